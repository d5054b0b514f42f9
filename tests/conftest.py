import os

import pytest
from loguru import logger

import fallbackguard

from .support import use_old_torch_path
from .toy.fixtures import ext, no_relaunch, plain, points, toy_driver, unhooked  # noqa: F401

try:
    from hypothesis import settings
except ImportError:  # The environments of torch 1.7 and 1.8 run no property tests.
    pass
else:
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=60, database=None
    )
    settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("FALLBACKGUARD_")]:
    del os.environ[variable]


def pytest_addoption(parser):
    parser.addoption(
        "--old-torch-path",
        action="store_true",
        help="use the code that handles old torch: no dispatch modes, and a static CUDA runtime",
    )


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # The workers have the cores between them already.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if config.getoption("--old-torch-path", False):
        use_old_torch_path()


def pytest_collection_modifyitems(items):
    # qemu 7.2 aborts if a worker starts a thread after its parent has had several.
    # On torch 1.4, any error inside `autograd.grad` switches checkpointing off for good.
    items.sort(key=lambda item: ("data_loader" not in item.name, "checkpoint" not in item.name))


@pytest.fixture(scope="session")
def device():
    import demo

    return demo.device()


@pytest.fixture(autouse=True)
def fresh_start():
    import torch

    torch.manual_seed(0)
    fallbackguard.reset()
    yield
    fallbackguard.disable()


@pytest.fixture
def log():
    """The records that fallbackguard logs, without those about the simulation."""
    records = []
    sink = logger.add(
        lambda message: records.append(message.record),
        filter=lambda r: (
            r["extra"].get("fallbackguard", {}).get("event") not in (None, "simulated")
        ),
    )
    yield records
    logger.remove(sink)
