"""The `--backend` option, a seed for every test, and the fixtures that several folders use."""

import os
import signal
import textwrap

import pytest
import torch

import fpar
from tests.compiling import compiling_by_default, without_inductor
from tests.sources import Package


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["native", "sim", "gloo", "sim-job"],
        default="native",
        help="sim installs the simulated accelerator; gloo runs the contract in a job on the CPU, "
        "and sim-job in a job on simulated cards",
    )
    parser.addoption("--processes", type=int, default=3, help="how many processes that job has")
    parser.addoption(
        "--compile", action="store_true", help="make compile=True the default, without Inductor"
    )
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")


def pytest_cmdline_main(config):
    backend = config.getoption("--backend")
    if backend in ("gloo", "sim-job") and fpar.distributed.process_count() == 1:
        if config.getoption("numprocesses", None):
            raise pytest.UsageError(f"--backend={backend} starts its own processes. Leave out -n.")
        from tests.distributed.jobs import run_pytest
        from tests.simulator import nccl

        launch = fpar.distributed.launch if backend == "gloo" else nccl.launch
        return run_pytest(launch, config.invocation_params.args, config.getoption("--processes"))


def pytest_configure(config):
    # A shell's background job starts with Ctrl-C ignored, and the tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("numprocesses", None):
        # The workers inherit this. Their idle OpenMP threads would spin on each other's cores.
        # OMP_WAIT_POLICY would stop that too, but it also turns off fpar's own spinning.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    if config.getoption("--backend") == "sim":
        from tests import simulator

        simulator.install()


def pytest_ignore_collect(collection_path, config):
    if "simulator" in collection_path.parts[-2:] and config.getoption("--backend") != "sim":
        return True
    if "in_job" in collection_path.parts[-2:] and config.getoption("--backend") != "gloo":
        return True
    if "on_cards" in collection_path.parts[-2:] and config.getoption("--backend") != "sim-job":
        return True


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        is_slow = lambda item: item.get_closest_marker("slow") is not None
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _compiled(request):
    if not request.config.getoption("--compile") or "eager_only" in request.keywords:
        yield
        return
    with without_inductor(), compiling_by_default():
        yield


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[2, 3])
def threads(request, set_threads):
    """Fewer threads than three lanes need, and then one for each. The lanes wait differently."""
    set_threads(request.param)


@pytest.fixture
def toy(tmp_path):
    """Write a package named `toy`, given the text of each module by its path."""

    def write(modules):
        for name, text in {"__init__": "", **modules}.items():
            path = tmp_path / "toy" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        return Package(tmp_path / "toy")

    return write
