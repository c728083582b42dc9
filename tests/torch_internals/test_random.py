"""Each lane draws from generators of its own, seeded from the caller's."""

import contextlib
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import get_rng_state
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fpar


def in_lanes(fn, count=3, device="cpu"):
    return list(fpar.parallel_apply(lambda: fn(fpar.axis_index()), devices=[device] * count))


def seeded(fn, count=3, device="cpu"):
    torch.manual_seed(0)
    return in_lanes(fn, count, device)


def in_turn(fn, order):
    """Run the lanes one after another, so that sharing a generator would show."""

    def lane(index):
        for turn in order:
            if turn == index:
                result = fn()
            fpar.barrier()
        return result

    return lane


def assert_all_differ(tensors):
    assert len({tuple(tensor.flatten().tolist()) for tensor in tensors}) == len(tensors)


def assert_private(draw, device="cpu"):
    first = seeded(in_turn(draw, [0, 1, 2]), device=device)
    assert_close(seeded(in_turn(draw, [2, 0, 1]), device=device), first, rtol=0, atol=0)
    assert_all_differ(first + in_lanes(lambda _: draw(), device=device))


@contextlib.contextmanager
def generator_untouched():
    before = torch.get_rng_state()
    yield
    assert torch.get_rng_state().equal(before)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, kwargs))
        return op(*args, **kwargs)


def ones():
    return torch.ones(4, 4, 4)


def noisy(x):
    return F.dropout(x) * torch.rand_like(x)


DRAWS = {
    "rand": lambda: torch.rand(8),
    "randn out": lambda: torch.randn(8, out=torch.empty(8)),
    "randint": lambda: torch.randint(2**62, (8,)),
    "randperm": lambda: torch.randperm(50),
    "normal": lambda: torch.normal(0.0, ones()),
    "poisson": lambda: torch.poisson(ones()),
    "multinomial": lambda: torch.multinomial(torch.ones(50), 50),
    "beta": lambda: torch.distributions.Beta(1.0, 2.0).sample((8,)),
    "dropout": lambda: F.dropout(ones()),
    "native dropout": lambda: torch.native_dropout(ones(), 0.5, True)[0],
    "rrelu": lambda: F.rrelu(-ones(), training=True),
    "attention": lambda: F.scaled_dot_product_attention(ones(), ones(), ones(), dropout_p=0.5),
    "lstm": lambda: torch.nn.LSTM(4, 4, 2, dropout=0.5)(ones())[0],
    "vmap different": lambda: torch.vmap(noisy, randomness="different")(ones()),
    "vmap same": lambda: torch.vmap(noisy, randomness="same")(ones()),
    "grad": lambda: torch.func.grad(lambda x: noisy(x).sum())(ones()),
    "functionalize": lambda: torch.func.functionalize(noisy)(ones()),
    "inference mode": lambda: torch.inference_mode()(noisy)(ones()),
    "nested": lambda: torch.cat(in_lanes(lambda _: torch.rand(8))),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_repeat_in_any_order_and_differ_between_lanes_and_calls(name):
    assert_private(DRAWS[name])


def test_a_dispatch_mode_sees_what_it_would_outside_and_draws_stay_private():
    def watched():
        with Watch() as watch:
            return noisy(ones()) + torch.rand(4), watch.seen

    assert_private(lambda: watched()[0])
    assert seeded(lambda _: watched()[1]) == [watched()[1]] * 3


def test_a_graph_traced_in_a_lane_holds_no_generator():
    outside = make_fx(noisy)(ones()).code
    assert in_lanes(lambda _: make_fx(noisy)(ones()).code, 1) == [outside]


def test_seeding_is_immune_to_the_lanes_default_device():
    def draw(_):
        with torch.device("meta"):
            return torch.rand(8, device="cpu")

    assert_close(seeded(draw), seeded(lambda _: torch.rand(8)))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_lanes_draw_under_an_enclosing_vmap(randomness):
    def draw():
        torch.manual_seed(0)
        split = lambda x: fpar.data_parallel(lambda _, x: noisy(x), (), x, ["cpu"] * 3)
        return torch.vmap(split, randomness=randomness)(torch.ones(2, 3, 64))

    got = draw()
    assert draw().equal(got)
    assert got[0].equal(got[1]) == (randomness == "same")
    assert_all_differ(got[0])


def test_a_checkpoint_around_a_map_replays_the_lanes_masks():
    def split(x):
        return fpar.data_parallel(lambda _, x: noisy(x) * x, (), x, ["cpu"] * 3) * x

    x = ones().requires_grad_()
    y = checkpoint(split, x, use_reentrant=False)
    y.sum().backward()
    assert_close(x.grad, 3 * y)


def test_vmap_still_refuses_randomness_by_default():
    with pytest.raises(RuntimeError, match="randomness error mode"):
        in_lanes(lambda _: torch.vmap(noisy)(ones()))


@pytest.mark.parametrize(
    "fn",
    [
        lambda: F.dropout(ones(), training=False),
        lambda: F.scaled_dot_product_attention(*[ones()[None]] * 3),
        lambda: (
            checkpoint(torch.sin, ones().requires_grad_(), use_reentrant=False).sum().backward()
        ),
        lambda: torch.rand(8, device="meta"),
        lambda: torch.rand(8, generator=torch.Generator()),
        lambda: in_lanes(lambda _: torch.get_rng_state()),
    ],
    ids=["eval", "attention", "checkpoint", "meta", "own generator", "nested"],
)
def test_lanes_that_draw_nothing_leave_the_callers_generator_alone(fn):
    with generator_untouched():
        in_lanes(lambda _: fn())


def test_the_caller_advances_alike_however_much_the_lanes_draw():
    seeded(lambda index: index == 1 and torch.rand(1))
    after = torch.rand(8)
    seeded(lambda _: (torch.get_rng_state(), torch.rand(1000)), 5)
    assert torch.rand(8).equal(after)


def test_saving_the_state_first_changes_no_draw():
    saved_first = seeded(lambda _: (torch.get_rng_state(), torch.rand(8))[1])
    assert_close(saved_first, seeded(lambda _: torch.rand(8)))


def test_an_explicit_generator_is_respected():
    def draw(_):
        generator = torch.Generator().manual_seed(7)
        return torch.rand(8, generator=generator), torch.poisson(ones(), generator)

    assert_close(in_lanes(draw), [draw(None)] * 3)


def test_manual_seed_in_a_lane_seeds_only_that_lane():
    def draw(index):
        torch.manual_seed(index + 10)
        return torch.initial_seed(), torch.rand(8)

    got = seeded(draw)
    assert torch.initial_seed() == 0
    assert_close(got, [draw(index) for index in range(3)])


def test_seed_in_a_lane_seeds_only_that_lane():
    with generator_untouched():
        assert in_lanes(lambda _: torch.seed() == torch.initial_seed()) == [True] * 3


def test_a_lane_saves_and_restores_its_own_state():
    def draw(_):
        state = get_rng_state()  # Imported before the first lane.
        with torch.random.fork_rng([]):
            forked = torch.rand(8)
        plain = torch.rand(8)
        torch.set_rng_state(state)
        return forked, plain, torch.rand(8)

    forked, plain, restored = zip(*in_lanes(draw))
    assert_close((forked, restored), (plain, plain))
    assert_all_differ(plain)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_in_lane", [False, True])
def test_checkpointed_dropout_replays_its_mask(reentrant, backward_in_lane):
    def forward(_):
        x = ones().requires_grad_()
        y = checkpoint(lambda x: noisy(x) * x, x, use_reentrant=reentrant)
        if backward_in_lane:
            y.sum().backward()
        return x, y

    for x, y in in_lanes(forward):
        if not backward_in_lane:
            with generator_untouched():
                y.sum().backward()
        assert_close(x.grad, 2 * y)


def test_a_lane_in_the_callers_thread_gives_its_generator_back_after_an_error():
    expected, inside = (seeded(lambda _: torch.rand(8), 1), torch.rand(8)), []

    def draw_and_fail(_):
        inside.append(torch.rand(8))
        raise KeyError

    with pytest.raises(KeyError):
        seeded(draw_and_fail, 1)
    assert_close((inside, torch.rand(8)), expected)


def test_nothing_changes_outside_lanes():
    in_lanes(lambda _: torch.rand(1))
    assert torch.manual_seed(3) is torch.default_generator is torch.random.default_generator
    assert torch.rand(8).equal(torch.rand(8, generator=torch.Generator().manual_seed(3)))
    assert torch.get_rng_state().equal(torch.default_generator.get_state())


def test_the_default_generator_of_torch_random_is_still_a_real_generator():
    def draw(_):
        return torch.rand(8, generator=torch.random.default_generator)

    expected = torch.rand(8, generator=torch.Generator().manual_seed(0))
    assert seeded(draw, 1)[0].equal(expected)


@pytest.mark.parametrize("patcher", ["mock", "monkeypatch"])
def test_lanes_keep_their_generators_after_the_default_one_was_mocked(patcher):
    in_lanes(lambda _: None)
    other = torch.Generator().manual_seed(5)
    with contextlib.ExitStack() as stack:
        if patcher == "mock":
            stack.enter_context(mock.patch("torch.random.default_generator", other))
        else:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(torch.random, "default_generator", other)
        assert torch.random.default_generator is other and torch.initial_seed() == 5
    assert torch.random.default_generator is torch.default_generator
    assert len(set(in_lanes(lambda _: torch.initial_seed()))) == 3


def test_a_function_that_uses_torch_random_can_still_be_pickled_by_value():
    cloudpickle = pytest.importorskip("cloudpickle")
    in_lanes(lambda _: None)
    fn = cloudpickle.loads(cloudpickle.dumps(lambda: torch.random.initial_seed()))
    assert fn() == torch.initial_seed()


@pytest.mark.slow
def test_lanes_work_where_torch_has_taken_the_spare_dispatch_key():
    script = """
import torch
taken = torch.library.Library("_", "IMPL")
if not torch._C._dispatch_has_backend_fallback(torch._C._dispatch_key_parse("Fake")):
    taken.fallback(torch.library.fallthrough_kernel, "Fake")
import fpar
def draw():
    torch.manual_seed(1)
    return torch.rand(8)
torch.manual_seed(0)
(inside,) = fpar.parallel_apply(draw, devices=["cpu"])
assert torch.initial_seed() == 0
torch.manual_seed(1)
assert torch.rand(8).equal(inside)
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


@pytest.fixture
def fresh_compiler():
    # Without a GPU, torch 2.11's CUDA build crashes once the first thread to compile has exited.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]
)
def test_the_compiling_call_draws_what_later_calls_do(backend):
    compiled = torch.compile(noisy, backend=backend, fullgraph=True)
    assert_private(lambda: compiled(ones()))


@pytest.mark.usefixtures("fresh_compiler")
def test_draws_between_compiled_graphs_are_private():
    @torch.compile(backend="aot_eager")
    def broken(x):
        state = torch.get_rng_state()
        first = noisy(x)
        torch.set_rng_state(state)
        return torch.stack([first, noisy(x)])

    assert_private(lambda: broken(ones()))
    assert all(first.equal(again) for first, again in in_lanes(lambda _: broken(ones())))


@pytest.mark.usefixtures("fresh_compiler")
def test_lanes_that_arrive_together_compile_once_and_leave_room_to_recompile():
    def slow_backend(graph, inputs):
        time.sleep(0.1)  # Long enough for every lane to miss the cache.
        return graph

    counter = CompileCounterWithBackend(slow_backend)
    compiled = torch.compile(lambda x: x * 2, backend=counter, fullgraph=True, dynamic=False)
    with generator_untouched():
        for compiles, rows in enumerate([2, 3], start=1):
            got = in_lanes(lambda i, rows=rows: compiled(torch.full((rows,), i)), 10)
            assert [x.tolist() for x in got] == [[2 * i] * rows for i in range(10)]
            assert counter.frame_count == compiles


@pytest.mark.usefixtures("fresh_compiler")
def test_lanes_share_only_code_whose_guards_and_backend_match():
    def scale(x, by):
        return x * by

    def negating_backend(graph, inputs):
        time.sleep(0.1)
        return lambda *args: [-out for out in graph(*args)]

    plain = torch.compile(scale, backend="eager", dynamic=False)
    negated = torch.compile(scale, backend=negating_backend, dynamic=False)
    calls = [(negated, 2), (plain, 2), (negated, 3)]
    assert in_lanes(lambda i: calls[i][0](torch.ones(1), calls[i][1]).item()) == [-2, 2, -3]


@pytest.mark.slow
def test_higher_order_ops_pass_the_key_of_the_lanes_generators():
    branch = lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
    x = torch.tensor([[1.0, 2.0], [-3.0, 1.0], [0.0, 1.0]])
    assert_close(fpar.pmap(branch, devices=["cpu"] * 3)(x), torch.stack([branch(row) for row in x]))
