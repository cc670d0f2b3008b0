import os
from pathlib import Path

import pytest
import torch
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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets named by TGPLUG_DATA."""
    if not os.environ.get("TGPLUG_DATA"):
        pytest.skip("set TGPLUG_DATA to a folder with the public data sets")
    return Path(os.environ["TGPLUG_DATA"])


def pytest_make_parametrize_id(val, argname):
    # Archives hold the time they were made at, and xdist's workers must agree on the names.
    return argname if isinstance(val, bytes) else None
