"""A few rounds of the fault simulation."""

import re
import subprocess
import sys

from tests.support.installs import PROJECT


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    result = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_faults_leave_what_a_clean_run_does():
    status, output = simulate("2", "--rounds", "2", "--jobs", "2")
    assert status == 0, output
    assert len(re.findall(r"agrees.*; [1-9][0-9]* processes died", output)) == 2


def test_a_broken_guarantee_is_noticed():
    status, output = simulate("1", "--sabotage", "delivery")
    assert status == 1
    assert "not as in a clean run: the webhooks" in output, output
