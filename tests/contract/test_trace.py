"""Displays and traces on every kind of lane."""

import torch

import fpar
from tests.helpers import randn, same


def test_traced_step_has_the_same_answer_and_says_whether_it_waited_for_devices(lanes):
    w, x = randn(), randn(7)
    loss = lambda w, x: (w * x).sin().sum()
    step = fpar.grad_and_value(
        lambda w, x: fpar.pmean(loss(w, x)), reduction="sum", **lanes.options
    )
    with fpar.trace() as t:
        found = step(*lanes.put((w, x)))
    same(found, torch.func.grad_and_value(loss)(w, x))
    on_cards = any(torch.device(device).type != "cpu" for device in lanes.devices)
    assert "of 1 call" in repr(t) and "lane " in t._repr_html_()
    assert ("waited for the devices" in repr(t)) == on_cards
