"""The mutation test finds every wait and `record_stream`, under any name and in any module."""

import ast

import pytest

from tests.pages import ROOT
from tests.simulator import mutations
from tests.sources import Package

STREAMS = """
    def wait(a, b): a.wait_stream(b)
    def record(x, a): x.record_stream(a)
    def hand_off(x, a, b): wait(a, b), record(x, a)
    def is_reached(wait): return wait
"""
IN_STREAMS = 4


def test_the_package_has_all_its_sites():
    assert len(mutations.sites(Package(ROOT / "fpar"), minimum=0)) >= mutations.MINIMUM_SITES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("from toy.moved.queues import wait as after\nafter(a, b)", ["after"]),
        ("from toy.moved import queues as q\nq.hand_off(x, a, b)", ["q.hand_off"]),
        ("import toy.moved.queues\ntoy.moved.queues.record(x, a)", ["toy.moved.queues.record"]),
        ("from .moved import passed_on\npassed_on(a, b)", ["passed_on"]),
        ("from toy.moved import queues\nmap(queues.wait, a, b)", ["queues.wait"]),
        ("from torch.accelerator import synchronize as drain\ndrain()", ["drain"]),
        ("events[0].synchronize()", ["events[0].synchronize"]),
        ("def wait(): lock.wait()\nwait()", []),
    ],
)
def test_no_move_or_alias_hides_a_site(toy, text, expected):
    init = "from toy.moved.queues import wait as passed_on"
    package = toy({"moved/queues": STREAMS, "moved/__init__": init, "user": text})
    found = mutations.sites(package, minimum=0)
    assert [ast.unparse(node) for _, node in found[IN_STREAMS:]] == expected


def test_too_few_sites_are_an_error(toy):
    with pytest.raises(LookupError, match="Only 4 of at least 5 sites"):
        mutations.sites(toy({"streams": STREAMS}), minimum=IN_STREAMS + 1)


def test_a_renamed_wrapper_is_an_error(toy):
    with pytest.raises(LookupError, match="hand_off"):
        mutations.sites(toy({"streams": STREAMS.replace("hand_off", "give")}), minimum=0)
