"""Checks whose values are on a card. A later call reports them, in every process at once."""

import pytest
import torch

import fpar
from fpar._devices import streams
from tests.helpers import same

LATE = r"params\['w'\] in an earlier call of grad_and_value is .* in process 0, but .* process 2"


def loss(params, x):
    return (x @ params["w"]).square().mean()


@pytest.fixture
def step(card):
    """A step whose weights have the given value. It has run once."""
    run = fpar.grad_and_value(loss)
    x = torch.arange(14.0).view(7, 2)

    def step(value):
        params = {"w": torch.full((2,), float(value))}
        return run({"w": params["w"].to(card)}, x.to(card)), torch.func.grad_and_value(loss)(
            params, x
        )

    step(1)
    return step


def test_the_first_call_of_its_kind_compares_at_once(me, card):
    params, x = {"w": torch.full((2,), float(me == 2), device=card)}, torch.ones(6, 2, device=card)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"params\['w'\] is .* process 0, but .* process 2"):
            fpar.grad_and_value(loss)(params, x)


def test_a_later_mismatch_is_raised_by_the_next_call_and_the_job_goes_on(me, step):
    step(me == 2)
    with pytest.raises(ValueError, match=LATE):
        step(1)
    for _ in range(3):
        same(*step(1))


def test_all_processes_raise_in_one_call_although_one_card_is_behind(me, step, monkeypatch):
    with monkeypatch.context() as patch:
        if me == 1:
            patch.setattr(streams.Event, "is_reached", lambda _, wait=False: False)
        step(me == 2)
        for _ in range(3):
            same(*step(1))
    step(1)  # This one learns that the values have arrived everywhere.
    with pytest.raises(ValueError, match=LATE):
        step(1)


@pytest.mark.parametrize("value", [1, 2])
def test_a_call_that_fails_in_one_process_neither_hides_nor_invents_a_mismatch(me, step, value):
    step(value if me == 2 else 1)
    with pytest.raises(ValueError, match="dim has 'rows'"):
        fpar.scatter(torch.ones(3), dim="rows" if me == 1 else 0)
    if value != 1:
        with pytest.raises(ValueError, match=LATE):
            step(1)
    for _ in range(2):
        same(*step(1))


def test_a_tensor_among_items_is_named(me, card):
    items = lambda value: [torch.ones(2, device=card), torch.full((2,), value, device=card)]
    fpar.scatter(items(1.0), dim="items")
    fpar.scatter(items(float(me == 2)), dim="items")
    with pytest.raises(ValueError, match=r"tree\[1\] in an earlier call of scatter"):
        for _ in range(2):
            fpar.scatter(items(1.0), dim="items")


def test_shutdown_reports_the_last_call(me, step):
    step(me == 2)
    with pytest.raises(ValueError, match="different tensors in one of their last calls"):
        fpar.distributed.shutdown()
    assert fpar.distributed.process_count() == 1
    fpar.distributed.init(timeout=20)


def test_losses_that_differ_along_a_mesh_axis_are_reported_by_every_process(job, me, card):
    mesh = fpar.Mesh(job, data=1, model=3)
    step = fpar.grad_and_value(lambda w, x: (w * x).sum() + fpar.axis_index("model"), devices=mesh)
    step(torch.ones(1, device=card), torch.ones(4, device=card))
    with pytest.raises(ValueError, match="found in an earlier call"):
        for _ in range(2):
            fpar.scatter(torch.ones(3))
