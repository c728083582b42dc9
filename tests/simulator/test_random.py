"""Lanes that share a card draw different, repeatable random numbers."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests import simulator
from tests.torch_internals import test_random
from tests.torch_internals.test_random import Watch, assert_all_differ, generator_untouched

CARD = "sim:1"
assert_private = partial(test_random.assert_private, device=CARD)
in_lanes = partial(test_random.in_lanes, device=CARD)
seeded = partial(test_random.seeded, device=CARD)


def ones():
    return torch.ones(64, device=CARD)


def fused_dropout():
    """As on CUDA, this op takes no generator."""
    return torch.native_dropout(ones(), 0.5, True)[0]


def watched_fused_dropout():
    with Watch():
        return fused_dropout()


def card_states():
    return [torch.sim.get_rng_state(index) for index in range(simulator.DEVICES)]


DRAWS = {
    "rand": lambda: torch.rand(8, device=CARD),
    "randperm": lambda: torch.randperm(50, device=CARD),
    "dropout": lambda: F.dropout(ones()),
    "no generator": fused_dropout,
    "no generator, in a dispatch mode": watched_fused_dropout,
    "default generator by name": lambda: torch.poisson(ones(), torch.sim.default_generators[1]),
    "vmap": lambda: torch.vmap(F.dropout, randomness="different")(ones()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_lanes_on_one_card_draw_from_their_own_generators(name):
    assert_private(lambda: DRAWS[name]().cpu())
    before = card_states()
    in_lanes(lambda _: DRAWS[name]())
    assert_close(card_states(), before)


def test_lanes_that_race_through_ops_without_a_generator_still_repeat():
    def draws(_):
        return [draw().cpu() for draw in [fused_dropout, DRAWS["rand"]] * 50]

    first = seeded(draws, 4)
    assert_all_differ([tensor for lane in first for tensor in lane])
    assert_close(seeded(draws, 4), first)


def test_one_lane_draws_other_numbers_on_each_device():
    (draws,) = seeded(lambda _: [torch.rand(8, device=d) for d in ["cpu", "sim:0", "sim:1"]], 1)
    assert_all_differ(draws)


def test_an_op_that_could_draw_and_does_not_leaves_the_caller_alone():
    with generator_untouched():
        in_lanes(lambda _: torch.native_dropout(ones(), 0.5, False))


def test_a_failing_op_gives_the_cards_generator_back():
    def fail_then_draw():
        with pytest.raises(RuntimeError, match="p to be in"):
            torch.native_dropout(ones(), 2.0, True)
        return fused_dropout().cpu()

    torch.manual_seed(0)
    before = card_states()
    assert_private(fail_then_draw)
    assert_close(card_states(), before)


@pytest.mark.parametrize("function", ["torch", "manual_seed", "manual_seed_all"])
@pytest.mark.parametrize("drew_before", [False, True])
def test_seeding_in_a_lane_matches_seeding_outside_and_stays_there(function, drew_before):
    def draw(index):
        with torch.accelerator.device_index(1):
            if drew_before:
                fused_dropout()
            (torch.manual_seed if function == "torch" else getattr(torch.sim, function))(index + 9)
            return torch.sim.initial_seed(), fused_dropout(), torch.rand(8, device="sim")

    before = card_states()
    got = in_lanes(draw)
    assert_close(card_states(), before)
    assert_close(got, [draw(index) for index in range(3)])


@pytest.mark.skipif(not hasattr(torch.accelerator, "random"), reason="needs a newer torch")
def test_torch_accelerator_reads_the_lanes_generator():
    def read(index):
        torch.sim.manual_seed_all(index)
        state = torch.accelerator.random.get_rng_state(CARD)
        seeds = torch.accelerator.random.initial_seed(), torch.accelerator.random.initial_seed(0)
        return seeds, state.equal(torch.sim.get_rng_state(CARD))

    assert in_lanes(read) == [((index, index), True) for index in range(3)]


def test_an_explicit_generator_is_respected():
    def draw(_):
        return torch.rand(8, device=CARD, generator=torch.Generator(CARD).manual_seed(7))

    assert_close(in_lanes(draw), [draw(None)] * 3)


def test_fork_rng_restores_the_lanes_state_on_the_card():
    def draw(_):
        with torch.random.fork_rng([1], device_type="sim"):
            forked = fused_dropout()
        return forked, fused_dropout()

    assert_close(*zip(*in_lanes(draw)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_in_lane", [False, True])
def test_checkpointed_dropout_replays_its_mask(reentrant, backward_in_lane):
    def block(x):
        return torch.native_dropout(x, 0.5, True)[0] * x * torch.rand_like(x)

    def forward(_):
        x = ones().requires_grad_()
        y = checkpoint(block, x, use_reentrant=reentrant)
        if backward_in_lane:
            y.sum().backward()
        return x, y

    for x, y in in_lanes(forward):
        if not backward_in_lane:
            y.sum().backward()
        assert_close(x.grad, 2 * y)


def test_seeding_and_drawing_touch_no_other_card_and_never_block():
    with torch.accelerator.device_index(1), simulator.counted() as counts:
        in_lanes(lambda _: (torch.manual_seed(1), fused_dropout(), torch.rand(8, device=CARD)))
    assert counts.contexts == {1}
    assert counts.host_syncs == []
