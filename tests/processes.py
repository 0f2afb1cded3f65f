"""Running scripts in processes of their own, under the limits that the system can impose."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


def start(script, folder, *arguments, prefix=(), **environment):
    command = [*prefix, sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    settings = {"PYTHONPATH": ROOT, "OPENBLAS_NUM_THREADS": 1, **environment}
    return subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in settings.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    printed, complaints = process.communicate()
    assert process.returncode == 0, printed + complaints
    return printed


def bound_by_permissions():
    """What to put before a command, since root may write anywhere."""
    if os.geteuid():
        return []
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("root cannot give up its rights here")
    return prefix
