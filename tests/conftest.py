import gc
import os
from collections import Counter

import pytest
import stand_in_card
import torch
from hypothesis import settings

import fedmeadow  # noqa: F401  (switches Flower's telemetry off before any test imports Flower)
from fedmeadow.common.cache_folder import CACHE_VARIABLE

os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--stand-in-card", action="store_true", help="Run `gpu` tests on the CPU.")


def pytest_configure(config):
    if config.getoption("--stand-in-card"):
        stand_in_card.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card, or --stand-in-card")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave most cases of a `sampled` test to `make test-all`, and start the long tests first."""
    cases = Counter()
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("exhaustive"):
            test = item.nodeid.partition("[")[0]
            if cases[test] % 4:
                item.add_marker("exhaustive")
            cases[test] += 1
    # Otherwise one worker would run them alone at the end.
    items.sort(key=lambda item: item.get_closest_marker("processes") is None)


def pytest_collection_finish():
    """A full garbage collection would take half a second to visit the libraries imported by now."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    os.environ[CACHE_VARIABLE] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FLWR_HOME"] = str(tmp_path_factory.mktemp("flwr"))
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("hub"))
    torch.set_num_threads(1)


@pytest.fixture
def counting(pytestconfig):
    """A context manager that counts a block's operator calls and waits on the card."""
    if not pytestconfig.getoption("--stand-in-card"):
        pytest.skip("only the stand-in card counts")
    return stand_in_card.counting


@pytest.fixture(scope="session", autouse=True)
def no_pdf():
    """Each comparison would spend a second on figures as PDF. They have tests of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedmeadow.experiments.comparison.results.can_draw_pdf", lambda: False)
        yield


@pytest.fixture
def sites(tmp_path):
    from threaded_sites import running_sites  # imports Flower, so only after `fedmeadow`

    with running_sites(tmp_path) as running:
        yield running
