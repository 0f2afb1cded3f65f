"""What a report says about the machine, and what it keeps to itself."""

from __future__ import annotations

import contextlib
import getpass
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import passlab

_PACKAGES = ["numpy", "scipy", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "torch"]
_PACKAGES += ["cupy-cuda12x", "cupy-cuda13x", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"]
_HOME_FOLDER = r"(?<![\w.])(?:/home/|/Users/|[A-Za-z]:\\+Users\\+)[^/\\\s'\"]+"


def environment() -> dict[str, str]:
    """Hardware and versions. The names of GPUs are with the results."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    found = {
        "processor": _processor(),
        "cores": str(usable),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "passlab": passlab.__version__,
    }
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def anonymous(data: Any) -> Any:
    """JSON data or text, with `~` for home folders, and no user name in any other path."""
    if isinstance(data, dict):
        return {anonymous(key): anonymous(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(anonymous, data))
    if not isinstance(data, str):
        return data
    home = os.path.expanduser("~")
    own = rf"(?<![\w.]){re.escape(home)}(?![\w-])|" if len(home) > 1 else ""
    data = re.sub(own + _HOME_FOLDER, "~", data)
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        data = re.sub(rf"(?<=[/\\]){re.escape(getpass.getuser())}(?=[/\\])", "~", data)
    return data
