"""Fits the text of `status` to a terminal of 80 columns."""

import re
import textwrap
from collections.abc import Mapping, Sequence

WIDTH = 80
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


def wrap(text: str, first_indent: str = "", indent: str = "") -> list[str]:
    """Returns the text as lines that fit the screen. A command in backticks stays whole, so that it can be copied."""
    protected = re.sub("`[^`]*`", lambda command: command[0].replace(" ", _NO_BREAK_SPACE), text)
    lines = textwrap.wrap(
        protected,
        WIDTH,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_NO_BREAK_SPACE, " ") for line in lines]


def name_some(names: Sequence[str], most: int = 5) -> str:
    """Returns the first `most` names, separated by commas, and the number of the rest."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def list_with_reasons(names_by_reason: Mapping[str, Sequence[str]]) -> str:
    """Returns text such as "a, b (one reason); c (another)"."""
    return "; ".join(f"{name_some(names)} ({reason})" for reason, names in names_by_reason.items())
