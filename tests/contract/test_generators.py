"""A generator that every lane would get gives each lane one of its own."""

import pytest
import torch
from torch import nn

import fpar
from tests.extension import assert_same_draws, checkpointed, mixed, noisy
from tests.helpers import same


class Noisy(nn.Module):
    def forward(self, x):
        return torch.rand(len(x), generator=self.generator)


def noise(generator, x):
    return torch.rand(len(x), generator=generator)


def from_module(generator, x, options):
    model = Noisy()
    model.generator = generator
    return fpar.data_parallel(fpar.functional(model), {}, x, **options)


ROUTES = {
    "params": lambda g, x, options: fpar.data_parallel(noise, g, x, **options),
    "batch": lambda g, x, options: fpar.spmd(noise, **options)(g, x),
    "keyword": lambda g, x, options: fpar.spmd(lambda x, g: noise(g, x), **options)(x, g=g),
    "replicated": lambda g, x, options: fpar.spmd(noise)(fpar.replicate(g, **options), x),
    "module": from_module,
}


@pytest.mark.parametrize("route", ROUTES)
def test_draws_repeat_under_a_seed_and_differ_between_lanes_and_calls(lanes, route):
    def two_calls(seed):
        generator, x = torch.Generator().manual_seed(seed), lanes.put(torch.ones(7))
        return torch.cat([ROUTES[route](generator, x, lanes.options) for _ in range(2)]).cpu()

    first = two_calls(0)
    same(two_calls(0), first, rtol=0, atol=0)
    assert len(torch.cat([first, two_calls(1)]).unique()) == 28


def test_a_single_lane_gets_the_generator_itself(lanes):
    seeded = lambda: torch.Generator().manual_seed(0)
    x = lanes.put(torch.ones(7))
    same(
        fpar.data_parallel(noise, seeded(), x, sizes=(7, 0, 0), **lanes.options), noise(seeded(), x)
    )


@pytest.mark.one_process
def test_a_generator_that_is_returned_is_the_callers(lanes):
    generator, x = torch.Generator(), lanes.put(torch.ones(7))
    carry = lambda g, x: (noise(g, x), g)
    assert fpar.data_parallel(carry, generator, x, **lanes.options)[1] is generator


def test_generators_that_belong_to_one_lane_are_left_alone(lanes):
    seeded = lambda: [torch.Generator().manual_seed(seed) for seed in range(3)]
    expected = torch.cat([noise(generator, [0]) for generator in seeded()])
    draw = lambda generator: noise(generator, [0])
    same(fpar.spmd(draw, streams=lanes.streams)(fpar.Shards(seeded(), lanes.devices)), expected)
    same(fpar.spmd(lambda own: draw(*own), in_dims="items", **lanes.options)(seeded()), expected)


@pytest.mark.eager_only
@pytest.mark.parametrize("fn", [noisy, mixed])
def test_a_checkpoint_repeats_an_extensions_draws_unless_lanes_share_a_device(lanes, fn):
    w, x = lanes.put((torch.rand(16, dtype=torch.float64), torch.rand(7, 16, dtype=torch.float64)))
    loss = lambda w, x: checkpointed(fn)(w, x).sum()
    step = fpar.grad_and_value(loss, reduction="sum", **lanes.options)
    is_job = fpar.distributed.process_count() > 1
    if is_job or len(set(lanes.devices)) == len(lanes.devices):
        grad, value = step(w, x)
        assert_same_draws(grad, w, value)
    else:
        with pytest.raises(RuntimeError, match=r"default generator.*one lane for each device"):
            step(w, x)


def test_lanes_draw_different_numbers_and_leave_their_devices_generators_alone(lanes):
    """Processes that share a seed must still agree on what they draw outside the call."""
    x = lanes.put(torch.ones(7, 8, dtype=torch.float64))
    if x.is_cpu:
        pytest.skip("the lanes' seeds are drawn from the CPU's generator")
    expected = torch.rand_like(x)
    torch.manual_seed(0)
    draws = torch.cat([fpar.spmd(torch.rand_like, **lanes.options)(x).cpu() for _ in range(2)])
    assert len(draws.unique()) == draws.numel()
    same(torch.rand_like(x), expected)
