import functools

import pytest

from passlab.devices.cuda import device as cuda_device
from passlab.devices.cuda import driver, tuning

try:
    from hypothesis import settings
except ImportError:  # A GPU machine may have only pytest, which is all that its tests need.
    collect_ignore_glob = ["*_properties.py"]
else:
    settings.register_profile("passlab", derandomize=True, deadline=None, database=None)
    settings.load_profile("passlab")


def pytest_collection_modifyitems(config, items):
    """Tests on real models need the network, so they run only when `-m` names them."""
    if "real_models" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("real_models")]


@pytest.fixture(autouse=True)
def predictable_environment(monkeypatch, tmp_path_factory):
    """No switches, no tuning results from other runs, and kernels that are ready when called."""
    folder = functools.cache(lambda: tmp_path_factory.mktemp("tuning"))
    monkeypatch.setattr(tuning, "cache_folder", lambda *_, **__: folder())
    monkeypatch.setattr(cuda_device, "COMPILE_IN_BACKGROUND", False)
    for name in ("PROFILE", "DUMP_SVG", "DUMP_ONNX", "DUMP_DIR"):
        monkeypatch.delenv(f"PASSLAB_{name}", raising=False)


@pytest.fixture
def emulator(monkeypatch):
    """Puts an emulated GPU behind `device="cuda"`."""
    from tests.emulator.driver import Emulator

    emulated = Emulator()
    monkeypatch.setattr(driver, "open_driver", lambda: emulated)
    return emulated


def _device(request):
    if request.param == "emulator":
        request.getfixturevalue("emulator")
    return "cpu" if request.param == "cpu" else "cuda"


GPUS = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=GPUS)
def cuda(request):
    """The name of the CUDA device: emulated, or real under `pytest -m gpu`."""
    return _device(request)


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return _device(request)
