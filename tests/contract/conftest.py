"""The contract suite runs on every kind of lane that this process can have.

Each test takes `lanes`, three of them, and compares with the unsplit call on the CPU.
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


def pytest_generate_tests(metafunc):
    if "lanes" in metafunc.fixturenames:
        kinds = ON_ACCELERATOR if torch.accelerator.is_available() else []
        if metafunc.config.getoption("--backend") == "native":
            kinds = ["cpu", *kinds]
        metafunc.parametrize("lanes", kinds, indirect=True)


@pytest.fixture
def lanes(request):
    if request.param == "cpu":
        yield Lanes(fpar.devices("cpu", 3))
        return
    cards = fpar.devices()
    a, b, c, d = (cards[i % len(cards)] for i in range(4))
    with contextlib.ExitStack() as stack:
        if a.type == "sim":
            from tests import simulator

            stack.enter_context(simulator.checked())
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
