"""The DAGSTER_HOME that the commands use."""

import os
from pathlib import Path

from lumen_etl.settings import Settings


def dagster_home(settings: Settings) -> Path:
    home = settings.lumen_home / "dagster"
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = home / f"dagster.yaml.{os.getpid()}"  # Another command may be reading the file.
    draft.write_bytes(Path(__file__).with_name("dagster.yaml").read_bytes())
    draft.replace(home / "dagster.yaml")
    return home
