"""Generates the reference parts of the docs from the code. `make format` writes them, and a test checks them."""

import ast
import inspect
import re
from itertools import pairwise
from pathlib import Path

import typer.main

from lumen_etl.cli.main import app
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.plugins.catalog import load_catalog

DOCS = Path(__file__).parents[2] / "docs"
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header, rows):
    lines = [header, ["-"] * len(header), *rows]
    return "".join(f"| {' | '.join(' '.join(str(cell).split()) for cell in line)} |\n" for line in lines)


def settings():
    def default(value):
        spelled = str(value).lower() if isinstance(value, bool) else value
        return "" if value in (None, (), {}, frozenset()) else f"`{spelled}`"

    # Pydantic can read these docstrings too, but would do so at the start of every command.
    body = ast.parse(inspect.getsource(Settings)).body[0].body
    meanings = {field.target.id: text.value.value for field, text in pairwise(body) if isinstance(field, ast.AnnAssign)}
    fields = Settings.model_fields.items()
    return table(
        ["Name", "Default", "Meaning"], [(f"`{n.upper()}`", default(f.default), meanings[n]) for n, f in fields]
    )


def commands():
    def rows(group, prefix=""):
        for name, command in group.commands.items():
            if hasattr(command, "commands"):
                yield from rows(command, f"{name} ")
            else:
                words = [p.opts[0] if p.opts[0].startswith("-") else p.name.upper() for p in command.params]
                yield f"`{prefix}{name}`", " ".join(f"`{word}`" for word in words), command.help

    return table(["Command", "Takes", "Does"], rows(typer.main.get_command(app)))


def tables():
    def section(spec, shared):
        columns = [
            (f"`{c.name}`", c.traits.view_type, c.description)
            for c in spec.view_columns
            if (c in spec.columns) != shared
        ]
        return table(["Column", "Type", "Meaning"], columns)

    catalog = load_catalog()
    specs = [spec for spec in (*catalog.specs, *catalog.views.values()) if spec.public]
    own = (f"\n### {spec.name}\n\n{spec.description}\n\n{section(spec, False)}" for spec in specs)
    return section(specs[0], True) + "".join(own)


def regenerated(page):
    return GENERATED.sub(lambda match: match[1] + globals()[match[2]]() + match[3], page.read_text())


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerated(page))
