"""Random meshes, layouts, sizes and stacks of transforms, against the unsplit call.

The program is `sin(x @ w)`. Each axis splits the rows, the inner dimension, the columns or nothing.
"""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fpar
from fpar import Dims
from tests.helpers import randn, same
from tests.partition.test_generated_calls import STACKS, stacked

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)
ROLES = st.sampled_from(["rows", "inner", "columns", None])
AXES = st.lists(st.tuples(st.integers(1, 3), ROLES), min_size=1, max_size=3).filter(
    lambda axes: math.prod(size for size, _ in axes) <= 12
)
LENGTHS = st.tuples(st.integers(1, 7), st.integers(1, 5), st.integers(1, 4))


class Drawn:
    def __init__(self, axes):
        self.roles = {name: role for name, (_, role) in zip("abc", axes)}
        sizes = {name: size for name, (size, _) in zip("abc", axes)}
        self.mesh = fpar.Mesh(fpar.devices("cpu", math.prod(sizes.values())), **sizes)

    def dims(self, *roles):
        """The layout of a tensor whose dimensions have these roles."""
        return Dims(**{name: roles.index(r) for name, r in self.roles.items() if r in roles})

    def psum(self, x, role):
        names = tuple(name for name in self.roles if self.roles[name] == role)
        return fpar.psum(x, names) if names else x


def compare(split, whole, outside, lengths):
    torch.manual_seed(0)
    x, w, v = randn(*lengths[:2]), randn(*lengths[1:]), randn(2)
    through = lambda f: stacked(outside, lambda v, _: f(w * v[0], x + v[1]))(v, None)
    try:
        expected = through(whole)
    except RuntimeError:
        assume(False)  # torch cannot nest these on one device.
    same(through(split), expected)


@seeded
@given(AXES, LENGTHS, STACKS)
def test_any_map_equals_the_unsplit_call(axes, lengths, outside):
    drawn = Drawn(axes)
    fn = lambda w, x: drawn.psum(x @ w, "inner").sin()

    def split(w, x):
        pieces = fpar.scatter(w, drawn.mesh, dim=drawn.dims("inner", "columns"))
        options = {
            "in_dims": drawn.dims("rows", "inner"),
            "out_dims": drawn.dims("rows", "columns"),
        }
        return fpar.data_parallel(fn, pieces, x, **options)

    compare(split, lambda w, x: (x @ w).sin(), outside, lengths)


@seeded
@given(AXES, LENGTHS, STACKS, st.sampled_from(["mean", "sum"]), st.booleans())
def test_any_step_equals_the_unsplit_one(axes, lengths, outside, reduction, resident):
    assume("functionalize" not in outside)
    drawn, inner = Drawn(axes), torch.arange(lengths[1])
    reduced = lambda rows: getattr(rows, reduction)()

    def loss(w, x, inner):
        return reduced(drawn.psum(drawn.psum(x[:, inner] @ w, "inner").sin().sum(1), "columns"))

    def split(w, x):
        mesh, rows = drawn.mesh, drawn.dims("rows")
        w = fpar.scatter(w, mesh, dim=drawn.dims("inner", "columns"))
        step = fpar.grad_and_value(loss, reduction=reduction, in_dims=0 if resident else rows)
        x = fpar.scatter(x, mesh, dim=rows) if resident else x
        grads, value = step(w, x, fpar.scatter(inner, mesh, dim=drawn.dims("inner")))
        return fpar.gather(grads) + value

    def whole(w, x):
        grads, value = torch.func.grad_and_value(lambda w: reduced((x @ w).sin().sum(1)))(w)
        return grads + value

    compare(split, whole, outside, lengths)
