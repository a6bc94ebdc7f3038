"""Installs the project outside the checkout, as a user would, but over this environment's dependencies."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

PROJECT = Path(__file__).parents[2]
_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
_OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def built_wheel(folder):
    subprocess.run([*_PIP, "wheel", *_OFFLINE, "--wheel-dir", folder, PROJECT], check=True)
    return next(folder.glob("*.whl"))


def installed(requirement, folder):
    """The Python of a new environment, in which the checkout cannot be imported."""
    venv.create(folder, symlinks=True)
    python, (packages,) = folder / "bin/python", folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([python, *_PIP[1:], "install", *_OFFLINE, "--ignore-installed", requirement], check=True, cwd=folder)
    finding = (
        "import lumen_api, lumen_etl, lumen_plugins as p; print(lumen_api.__file__, lumen_etl.__file__, p.__file__)"
    )
    assert subprocess.check_output([python, "-c", finding], cwd=folder, text=True).count(str(packages)) == 3
    assert subprocess.check_output([folder / "bin/lumen-etl", "--version"], cwd=folder)
    return python
