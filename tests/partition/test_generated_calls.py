"""Random trees, dims, rows, lanes and stacks of transforms, against the unsplit call."""

import dataclasses

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fpar
from tests.helpers import TRANSFORMS, Batch, randn, same


@dataclasses.dataclass
class Pair:
    first: object
    second: object


# A tree of dims, which is also the plan of the batch: each leaf gets its rows along its dim.
PLANS = st.recursive(
    st.sampled_from([0, 1, -1, None]),
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3),
        st.dictionaries(st.sampled_from("abc"), inner, min_size=1),
        st.builds(Batch, inner, inner),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=4,
)

STACKS = st.lists(st.sampled_from(sorted(set(TRANSFORMS) - {"none", "hessian"})), max_size=2)


def over(fn, plan, *trees):
    """`fn(dim, *leaves)` at each leaf, written without fpar."""
    if isinstance(plan, dict):
        return {key: over(fn, plan[key], *(tree[key] for tree in trees)) for key in plan}
    if isinstance(plan, Pair):
        return Pair(**over(fn, vars(plan), *map(vars, trees)))
    if isinstance(plan, (list, Batch)):
        children = [over(fn, *row) for row in zip(plan, *trees, strict=True)]
        return children if isinstance(plan, list) else Batch(*children)
    return fn(plan, *trees)


def leaves(plan, tree):
    found = []
    over(lambda _, leaf: found.append(leaf), plan, tree)
    return found


def stacked(names, f):
    for name in names:
        f = TRANSFORMS[name](f)
    return f


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    PLANS, st.integers(0, 9), st.integers(1, 5), STACKS, STACKS, st.randoms(note_method_calls=False)
)
def test_any_call_equals_the_unsplit_one(plan, rows, count, outside, inside, random):
    torch.manual_seed(0)
    batch = over(lambda dim: randn(2, 2) if dim is None else randn(rows, 2).movedim(0, dim), plan)
    cuts = sorted(random.randint(0, rows) for _ in range(count - 1))
    sizes = [b - a for a, b in zip([0, *cuts], [*cuts, rows])]
    if random.random() < 0.5 or not set(leaves(plan, plan)) - {None}:
        sizes = None
    scale = stacked(inside, lambda w, _: (w * w.flip(0)).tanh())

    def fn(w, tree):
        return over(lambda _, leaf: (leaf * scale(w, None).sum()).sin(), plan, tree)

    def split(w, tree):
        options = {"in_dims": plan, "out_dims": plan, "sizes": sizes}
        out = fpar.data_parallel(fn, w, tree, fpar.devices("cpu", count), **options)
        assert type(out) is type(tree)
        return out

    def through(call):
        def flat(w, _):
            parts = [leaf.flatten() for leaf in leaves(plan, call(w, batch))]
            return torch.cat([w, *parts])

        return stacked(outside, flat)(w, None)

    w = randn(2)
    try:
        expected = through(fn)
    except RuntimeError:
        assume(False)  # torch cannot nest these on one device.
    same(through(split), expected)
