import importlib.util

import pytest

_NEEDED = ("anywidget", "matplotlib", "pandas", "pygraphviz")
if not all(map(importlib.util.find_spec, _NEEDED)):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def encoder():
    import passlab

    return passlab.datasets.load("tiny_encoder")
