"""Modules that refer to themselves still use the weights that they are given."""

import functools
import types
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

from tests.modules import Net, assert_matches_torch, in_lanes, other_weights


class Helper:
    def __init__(self, model):
        self.model, self.myself = model, self

    def __call__(self, x):
        return self.model.a(x)


def recursive(model):
    def go(x, depth=2):
        return go(model.a(x), depth - 1) if depth else x

    return go


def through_a_global(model):
    scope = {"layer": model.a}
    return eval("lambda x: layer(x)", scope)


def holding(wrap, unwrap):
    def build(model):
        held = wrap(model.a)
        return lambda x: unwrap(held)(x)

    return build


@pytest.mark.parametrize(
    "refer",
    [
        Helper,
        recursive,
        through_a_global,
        lambda model: model.a.forward,
        lambda model: lambda x: model.a(x),
        lambda model: lambda x, layer=model.a: layer(x),
        lambda model: lambda x, *, layer=model.a: layer(x),
        lambda model: functools.partial(nn.Linear.forward, model.a),
        lambda model: torch.no_grad()(torch.enable_grad()(model.a.forward)),
        lambda model: Helper(model).__call__,
        holding(lambda a: [a], lambda held: held[0]),
        holding(lambda a: [a] * 300, lambda held: held[-1]),
        holding(lambda a: {"key": (a,)}, lambda held: held["key"][0]),
        holding(lambda a: {a}, lambda held: next(iter(held))),
        holding(lambda a: types.SimpleNamespace(a=a), lambda held: held.a),
        holding(nn.Sequential, lambda held: held),
        holding(weakref.ref, lambda held: held()),
        holding(weakref.proxy, lambda held: held),
    ],
)
def test_self_reference_uses_the_given_weights(refer):
    model = Net(lambda self, x: self.b(self.indirect(x)))
    vars(model)["indirect"] = refer(model)
    assert_matches_torch(model)


def test_wrapped_forward_uses_the_given_weights():
    model = Net()
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda x: 2 * inner(x))
    assert_matches_torch(model)


def test_class_that_names_its_instance_uses_the_given_weights():
    class Careless(Net):
        def forward(self, x):
            return model.a(x)

    model = Careless()
    assert_matches_torch(model)


@pytest.mark.parametrize("registered", [False, True])
def test_back_reference_to_the_parent_uses_the_given_weights(registered):
    model = Net(lambda self, x: self.child(x))
    model.child = Net(lambda self, x: self.parent.a(self.a(x)))
    if registered:
        model.child.parent = model
    else:
        vars(model.child)["parent"] = model
    params, x = other_weights(model), torch.randn(7, 4)
    want = functional_call(model, params, x, tie_weights=False)
    assert_close(in_lanes(model, params, x), want)


def test_submodule_passed_as_an_argument_uses_the_given_weights():
    class Applies(Net):
        def forward(self, x, layer):
            return layer(x)

    model = Applies()
    assert_matches_torch(model, kwargs={"layer": model.b})


def test_self_reference_that_cannot_be_copied_raises():
    model = Net(lambda self, x: self.indirect(x))
    model.indirect = functools.lru_cache(model.a.forward)
    with pytest.raises(TypeError, match="refers to itself through a _lru_cache_wrapper"):
        in_lanes(model, other_weights(model), torch.randn(7, 4))
