"""A card's only lane draws from that card's default generator."""

import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fpar
from fpar._torch import random_defaults
from tests.extension import assert_same_draws, mixed, noise, noisy
from tests.simulator.generators import capturing, seedings
from tests.simulator.test_random import card_states
from tests.torch_internals.test_default_generators import BACKWARDS, REFUSAL, in_the_step, inputs
from tests.torch_internals.test_random import assert_all_differ, generator_untouched

CARDS = ["sim:0", "sim:1", "sim:2"]
DRAWS = {
    "rand": torch.rand_like,
    "no generator": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "extension": noise,
}
draws = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def ones(rows=3, device="sim:0"):
    return torch.ones(rows, 64, device=device)


def split(draw, devices=CARDS, rows=3):
    return fpar.spmd(draw, devices=devices)(ones(rows, devices[0])).cpu()


@pytest.mark.parametrize("fn", [noisy, mixed])
@pytest.mark.parametrize("devices", [["sim:1"], CARDS, ["sim:0", "cpu", "sim:2"]], ids=",".join)
@pytest.mark.parametrize("backward", BACKWARDS)
def test_a_devices_only_lane_repeats_an_extensions_draws(backward, devices, fn):
    w, x = inputs(devices[0])
    grad, total = backward(fn, w, x, devices)
    assert_same_draws(grad, w, total)


@pytest.mark.parametrize("fn", [noisy, mixed])
@pytest.mark.parametrize("backward", BACKWARDS)
def test_lanes_that_share_a_card_refuse_to_recompute_an_extensions_draws(backward, fn):
    with pytest.raises(RuntimeError, match=REFUSAL.replace(".*", "sim:1.*")):
        backward(fn, *inputs("sim:0"), ["sim:0", "sim:1", "sim:1"])


@draws
def test_a_single_lane_draws_what_plain_torch_does(draw):
    def run(call):
        torch.manual_seed(0)
        with generator_untouched():
            return [call(), call(), torch.rand(8, device="sim:1")]

    assert_close(run(lambda: split(draw, ["sim:1"])), run(lambda: draw(ones(3, "sim:1")).cpu()))


@draws
def test_cards_with_one_seed_draw_numbers_that_repeat_and_differ_between_lanes_and_calls(draw):
    state, before = torch.get_rng_state(), card_states()
    first = [*split(draw), *split(draw), *split(draw, rows=1)]
    assert_all_differ(first)
    assert_close(card_states(), before)
    torch.set_rng_state(state)
    assert_close([*split(draw), *split(draw), *split(draw, rows=1)], first)


@pytest.mark.parametrize("devices", [["sim:1"], CARDS], ids=",".join)
def test_a_call_without_draws_changes_no_generator(devices):
    before = card_states()
    with generator_untouched():
        split(lambda x: torch.native_dropout(x, 0.5, False)[0], devices)
    assert_close(card_states(), before)


@pytest.mark.parametrize("devices", [["sim:1"], CARDS], ids=",".join)
def test_a_step_does_not_seed_the_default_generators(devices):
    loss = lambda w, x: (torch.native_dropout(w * x, 0.5, True)[0] * torch.rand_like(x)).mean()
    arguments, before = inputs(devices[0]), seedings()
    fpar.grad_and_value(loss, devices=devices)(*arguments)
    assert seedings() == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_sets_the_generator_before_its_forward_pass_as_before_its_second(reentrant):
    """cuDNN's RNNs draw the same masks in both only if both start by restarting their dropout."""
    counts = []

    def block(w):
        counts.append(seedings()[0])
        return w.sin()

    (w, x), before = inputs("sim:0"), seedings()[0]
    fn = lambda w, x: checkpoint(block, w, use_reentrant=reentrant)
    fpar.data_parallel(fn, w, x, ["sim:0"]).sum().backward()
    assert before < counts[0] < counts[1]


@draws
def test_generators_that_cannot_share_a_state_are_seeded_and_restored(draw):
    expected, before = split(draw), card_states()
    torch.manual_seed(0)
    with mock.patch.object(random_defaults, "_spare_generator", lambda card: None):
        assert_close(split(draw), expected)
    assert_close(card_states(), before)


@pytest.mark.parametrize("devices", [["sim:1"], CARDS], ids=",".join)
def test_seeding_stays_in_the_lane_even_if_it_raises(devices):
    def seed_and_fail(x):
        torch.manual_seed(7)
        assert_close(
            noise(x).cpu(), torch.rand(x.shape, generator=torch.Generator().manual_seed(7))
        )
        raise KeyError

    before = card_states()
    with pytest.raises(KeyError):
        split(seed_and_fail, devices)
    assert_close(card_states(), before)
    assert not split(noise, devices).equal(split(noise, devices))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("devices", [["sim:1"], CARDS], ids=",".join)
def test_a_checkpoint_around_a_map_replays_cards_that_it_does_not_know_of(devices, reentrant):
    w, x = inputs("cpu")
    fn = lambda w, x: fpar.data_parallel(mixed, w, x, devices).cpu() * x
    first, second = [checkpoint(fn, w, x, use_reentrant=reentrant) for _ in range(2)]
    (total := (first + second).sum()).backward()
    assert_same_draws(w.grad, w, total)
    assert not first.equal(second)


@pytest.mark.parametrize("saved", [False, True])
def test_a_step_with_dropout_on_one_lane_can_be_captured(saved):
    block = lambda w, x: torch.native_dropout(F.dropout(w * x), 0.5, True)[0]
    run = lambda *args: checkpoint(block, *args, use_reentrant=False) if saved else block(*args)
    step = fpar.grad_and_value(lambda w, x: run(w, x).sum(), devices=["sim:1"], reduction="sum")
    w, x = inputs("sim:1")
    with capturing():
        grad, total = step(w, x)
    assert_same_draws(grad, w, total)


@pytest.mark.parametrize("devices", [["sim:1"] * 3, CARDS], ids=",".join)
def test_several_lanes_can_be_captured_only_if_they_draw_nothing(devices):
    with capturing():
        assert_close(split(torch.sin, devices), torch.ones(3, 64).sin())
        with pytest.raises(RuntimeError, match=r"being captured.*single lane"):
            split(F.dropout, devices)


def test_lanes_of_a_mesh_stay_in_step_after_an_extension_draws_different_amounts():
    def draw():
        first = noise(ones(1, "sim"))
        noise(ones(1 + fpar.axis_index("model"), "sim"))
        return torch.cat([first, DRAWS["no generator"](first), noise(first)]).cpu()

    mesh = fpar.Mesh([f"sim:{index}" for index in range(4)], data=2, model=2)
    a, a_again, b, b_again = fpar.parallel_apply(draw, devices=mesh)
    assert_close((a, b), (a_again, b_again))
    assert_all_differ([*a, *b])


class Noise(nn.Module):
    def forward(self, w, x):
        self.seen.append(draws := torch.stack([draw(x) for draw in DRAWS.values()]))
        return w * x * draws.sum(0)


def test_all_kinds_of_draws_under_whole_batch_agree_between_cards_and_are_replayed():
    (w, x), seen = inputs("sim:0"), []
    whole = fpar.whole_batch(layer := Noise(), in_dims=(None, 0))
    with whole, mock.patch.object(Noise, "seen", seen, create=True):
        for _ in range(2):
            grad, total = in_the_step(layer, w, x, CARDS)
            assert_same_draws(grad, w, total)
    assert len({tuple(draws.flatten().tolist()) for draws in seen}) == 4  # Two in each step.


@pytest.mark.timeout(60)
def test_a_call_from_another_thread_leaves_a_card_that_is_in_use_alone():
    def draw(x, interrupted):
        first = noise(x)
        if interrupted:
            call = lambda: others.append(split(DRAWS["no generator"], ["sim:1"]))
            (thread := threading.Thread(target=call)).start()
            thread.join()
        return torch.cat([first, noise(x)])

    def run(interrupted):
        torch.manual_seed(0)
        return split(lambda x: draw(x, interrupted), ["sim:1"])

    others = []
    assert_close(run(True), run(False))
    assert len(others) == 1


@pytest.mark.parametrize("devices", [["sim:0"], CARDS])
def test_a_seeded_block_that_restores_the_generator_does_not_rewind_later_draws(devices):
    def draw(x):
        with torch.random.fork_rng(devices=[x.device.index], device_type="sim"):
            torch.manual_seed(7)
        return torch.rand_like(x)

    assert not torch.equal(split(draw, devices).cpu(), split(draw, devices).cpu())


def test_overlapping_calls_from_two_threads_draw_different_numbers():
    drawn, done, results = threading.Event(), threading.Event(), []

    def slow(x):
        values = torch.rand_like(x)
        drawn.set()
        assert done.wait(20)
        return values

    thread = threading.Thread(target=lambda: results.append(split(slow)))
    thread.start()
    assert drawn.wait(20)
    results.append(split(torch.rand_like))
    done.set()
    thread.join()
    assert not torch.equal(results[0].cpu(), results[1].cpu())
