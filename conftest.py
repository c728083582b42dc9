"""Options and fixtures for the tests, and for the examples in docstrings."""

import pytest
import torch

import fpar


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["native", "sim"],
        default="native",
        help="sim installs the simulated accelerator, for the whole process",
    )


def pytest_configure(config):
    if config.getoption("--backend") == "sim":
        from tests import simulator

        simulator.install()


def pytest_ignore_collect(collection_path, config):
    if "simulator" in collection_path.parts[-2:] and config.getoption("--backend") != "sim":
        return True


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(torch=torch, fpar=fpar)
    torch.manual_seed(0)
