"""Random Modules that write to their state, against the unsplit call."""

import contextlib
import copy
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fpar
from tests.helpers import randn, same
from tests.state import INDIRECT_WRITES, KINDS, RESIZES, Stateful

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64]

VALUES = {  # What a layer writes. Whole numbers are exact in every dtype.
    "constant": lambda x: x.new_tensor(2),
    "rows": lambda x: x.new_tensor(len(x)),
    "largest": lambda x: x.amax().mul(4).round(),
}

ADDITIONS = {
    "method": lambda t, v: t.add_(v),
    "data": lambda t, v: t.data.add_(v),
    "assigned data": lambda t, v: setattr(t, "data", t.data + v),
    "items": lambda t, v: t.__setitem__(..., t + v),
    "foreach": lambda t, v: torch._foreach_add_([t], [v.expand_as(t)]),
    "numpy": lambda t, v: t.data.view(-1).view(torch.uint8).numpy().__ior__(1),
    **INDIRECT_WRITES,
    **RESIZES,
}

LAYERS = st.tuples(
    st.sampled_from(KINDS),
    st.integers(0, 3),
    st.sampled_from(DTYPES),
    st.sampled_from(sorted(ADDITIONS)),
    st.sampled_from(sorted(VALUES)),
)


def stateful(kind, rank, dtype, write, value):
    dtype = torch.float64 if kind == "trainable" and dtype is torch.int64 else dtype
    first = torch.randint(3, (2,) * rank).to(dtype)
    return Stateful(kind, ADDITIONS[write], lambda x: VALUES[value](x.detach()).to(dtype), first)


@pytest.mark.slow
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(LAYERS, min_size=1, max_size=2),
    st.sampled_from([[3, 2, 2], [1, 0, 4], [2, 1, 1, 1], [3]]),
    st.sampled_from(["data_parallel", "grad_and_value"]),
    st.booleans(),
    st.booleans(),
)
def test_any_module_state_equals_the_unsplit_one_or_is_told_of(layers, sizes, way, passed, whole):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(stateful(*layer) for layer in layers))
    split, options = copy.deepcopy(model), {"devices": ["cpu"] * len(sizes), "sizes": sizes}
    states = lambda m: {f"{i}.state": layer.state for i, layer in enumerate(m)}
    weights = lambda m: {f"{i}.w": layer.w for i, layer in enumerate(m)}
    loss = lambda params, x, state: torch.func.functional_call(split, (params, state), x).mean()

    def step(x):
        params, state = weights(split), states(split) if passed else {}
        if way == "grad_and_value":
            grads, value = fpar.grad_and_value(loss, **options)(params, x, state)
            return value, tuple(grads.values())
        fn = lambda both, x: loss(both[0], x, both[1])
        value = fpar.data_parallel(fn, (params, state), x, out_dims="mean", **options)
        return value, torch.autograd.grad(value, list(params.values()))

    direct = all(
        kind == "buffer" or write not in {"foreach", *INDIRECT_WRITES}
        for kind, _, _, write, _ in layers
    )
    agree = whole or len(sizes) == 1 or all(layer[-1] == "constant" for layer in layers)
    for x in randn(2, sum(sizes), 3):
        try:
            with fpar.whole_batch(Stateful) if whole else contextlib.nullcontext():
                got = step(x)
        except (RuntimeError, UserWarning) as error:
            assert not (direct and agree)
            assert re.search("whole_batch|through a view|modified .* in place", str(error))
            return
        value = model(x).mean()
        expected = value, torch.autograd.grad(value, list(weights(model).values()))
        same((got, states(split)), (expected, states(model)))
