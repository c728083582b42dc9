"""The contract suite runs on every kind of lane that this process can have.

Each test takes `lanes`, three of them, and compares with the unsplit call on the CPU. With
`--backend=gloo` or `--backend=sim-job` they are three processes, and tests marked `one_process` are
left out.
"""

import contextlib
import dataclasses

import pytest
import torch

import fpar


@dataclasses.dataclass
class Lanes:
    devices: object
    home: object = "cpu"  # Where the caller's data starts.
    streams: object = None

    @property
    def options(self):
        return {"devices": self.devices, "streams": self.streams}

    def put(self, tree):
        return fpar.tree_map(lambda t: t.to(self.home), tree)


ON_ACCELERATOR = ["one-card", "mixed", "from-host", "explicit", "ambient", "reversed"]
IN_A_JOB_ON_CARDS = ["own-card", "own-stream", "own-ambient", "own-from-host"]


def pytest_generate_tests(metafunc):
    if "lanes" in metafunc.fixturenames:
        kinds = ON_ACCELERATOR if torch.accelerator.is_available() else []
        if metafunc.definition.get_closest_marker("cpu_lanes"):
            kinds = []
        if metafunc.config.getoption("--backend") == "native":
            kinds = ["cpu", *kinds]
        if metafunc.config.getoption("--backend") == "gloo":
            kinds = ["gloo"]
        if metafunc.config.getoption("--backend") == "sim-job" and kinds:
            kinds = IN_A_JOB_ON_CARDS
        metafunc.parametrize("lanes", kinds, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--backend") in ("gloo", "sim-job"):
        in_job = lambda item: {"lanes", "job"} & set(item.fixturenames)
        wanted = lambda item: in_job(item) and "one_process" not in item.keywords
        config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
        items[:] = filter(wanted, items)


def _job_on_cards(kind):
    from tests import simulator

    job = fpar.distributed.init(backend="nccl", timeout=20)
    card = job[fpar.distributed.process_index()]
    streams = [torch.Stream(card)] * len(job) if kind == "own-stream" else None
    ambient = torch.Stream(card) if kind == "own-ambient" else contextlib.nullcontext()
    with simulator.checked(), ambient:
        yield Lanes(job, "cpu" if kind == "own-from-host" else card, streams)
        torch.distributed.barrier()


@pytest.fixture
def lanes(request):
    if request.param == "cpu":
        yield Lanes(fpar.devices("cpu", 3))
        return
    if request.param == "gloo":
        yield Lanes(fpar.distributed.init(backend="gloo", timeout=20))
        torch.distributed.barrier()  # A test that fails in one process must not upset the next.
        return
    if request.param in IN_A_JOB_ON_CARDS:
        yield from _job_on_cards(request.param)
        return
    cards = fpar.devices()
    a, b, c, d = (cards[i % len(cards)] for i in range(4))
    with contextlib.ExitStack() as stack:
        if a.type == "sim":
            from tests import simulator

            stack.enter_context(simulator.checked())
            if "lanes_race" in request.keywords:
                stack.callback(simulator.reports)  # Reading them clears them.
        if request.param == "ambient":
            for card in reversed(cards):
                stack.enter_context(torch.Stream(card))
        yield {
            "one-card": lambda: Lanes([a, a, a], a),
            "mixed": lambda: Lanes([a, "cpu", b], a),
            "from-host": lambda: Lanes([b, a, b], "cpu"),
            "explicit": lambda: Lanes([a, b, a], a, [torch.Stream(x) for x in (a, b, a)]),
            "ambient": lambda: Lanes([a, b, b], a),
            "reversed": lambda: Lanes([c, b, a], d),
        }[request.param]()
