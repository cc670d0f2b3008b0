import gc
import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch

with suppress(ModuleNotFoundError):  # The `gpu` tests do without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        max_examples=15,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture
def device():
    """A CUDA device, or else a simulated one. A test that asks for it gets the mark `gpu`."""
    if torch.cuda.is_available():
        yield torch.device("cuda", 0)
        return
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch is too old for the simulated device")
    from tests.devices.simulated import simulated_device

    with simulated_device() as simulated:
        yield simulated


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make lives to the end, so the collector is spared its passes over it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)
    # Last, so that the other tests meet a torch that has no second device.
    items.sort(key=lambda item: item.get_closest_marker("gpu") is not None)


@pytest.fixture(params=["float64", pytest.param("device", marks=pytest.mark.gpu)])
def to(request):
    """Each kind of argument for `.to`: another float type, and another device."""
    return request.getfixturevalue("device") if request.param == "device" else torch.float64


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets named by TGPLUG_DATA."""
    if not os.environ.get("TGPLUG_DATA"):
        pytest.skip("set TGPLUG_DATA to a folder with the public data sets")
    return Path(os.environ["TGPLUG_DATA"])


def pytest_make_parametrize_id(val, argname):
    # Archives hold the time they were made at, and xdist's workers must agree on the names.
    return argname if isinstance(val, bytes) else None
