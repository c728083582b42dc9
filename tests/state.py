"""Modules that keep state, and ways to see what a call has said of it."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call

import fpar
from tests.helpers import randn, same

KINDS = ["buffer", "frozen", "trainable", "attribute"]


def _assign_data(t, v):
    t.data = t.data * 0.5 + v


def _assign_items(t, v):
    t[...] = t * 0.5 + v


def _add_in_place(t, v):
    t += v


def _resize(t, v):
    t.data = torch.cat([t.data.reshape(-1), v.reshape(1)])


# Ways to write a number `v` into `t` that work for every kind of tensor.
WRITES = {
    "method": lambda t, v: t.mul_(0.5).add_(v),
    "data": lambda t, v: t.data.mul_(0.5).add_(v),
    "view of data": lambda t, v: t.data.view(-1)[:1].add_(v),
    "foreach on data": lambda t, v: torch._foreach_add_([t.data], [v.expand_as(t)]),
    "assigned data": _assign_data,
    "items": _assign_items,
    "operator": _add_in_place,
    "data, then method": lambda t, v: (t.data.add_(v), t.mul_(0.5)),
}
# These work for buffers, and are errors for the other kinds.
INDIRECT_WRITES = {
    "view": lambda t, v: t.view(-1)[:1].add_(v),
    "detach": lambda t, v: t.detach().add_(v),
    "out": lambda t, v: torch.add(t.detach(), v, out=t.detach()),
}
RESIZES = {"grown data": _resize}


class Stateful(nn.Module):
    """Writes `value(x)` into its tensor `state`, and then scales the rows by that."""

    def __init__(self, kind, write, value=lambda x: x.new_ones(()), first=None):
        super().__init__()
        self.w, self.write, self.value = nn.Parameter(randn(3)), write, value
        first = randn(2, 3) if first is None else first
        if kind == "buffer":
            self.register_buffer("state", first)
        else:
            self.state = first if kind == "attribute" else nn.Parameter(first, kind == "trainable")

    def forward(self, x):
        with torch.no_grad():
            self.write(self.state, self.value(x))
        return (x * self.w * self.state.sum().to(x.dtype)).sin()


def placed(model, device):
    """A copy of `model` on `device`, with its plain attributes too."""
    model = copy.deepcopy(model).to(device)
    for part in model.modules():
        moved = {k: v.to(device) for k, v in vars(part).items() if isinstance(v, torch.Tensor)}
        vars(part).update(moved)
    return model


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def mean_square(model):
    return lambda params, x: functional_call(model, params, x).square().mean()


def assert_trains_as_one_device(
    model, lanes, loss=mean_square, batch=None, context=None, **options
):
    """Over three steps of SGD, compare the losses, the gradients and the state."""
    split = placed(model, lanes.home)
    step = fpar.grad_and_value(loss(split), **lanes.options, **options)
    for _ in range(3):
        x = randn(8, 3) if batch is None else batch()
        with context(split) if context else contextlib.nullcontext():
            grads, value = step(trainable(split), lanes.put(x))
        params = trainable(model)
        expected = loss(model)(params, x)
        expected_grads = torch.autograd.grad(expected, [*params.values()], materialize_grads=True)
        same((value, list(grads.values())), (expected, list(expected_grads)))
        for own, found in (params, expected_grads), (trainable(split), grads.values()):
            for param, grad in zip(own.values(), found):
                param.data -= 0.1 * grad.detach()
        same(split.state_dict(), model.state_dict(), equal_nan=True)
    hear_from(lanes)
    return split


def hear_from(lanes):
    """Make a later call, at which the checks of an accelerator's tensors report."""
    if torch.accelerator.is_available():
        for card in fpar.devices():
            torch.accelerator.synchronize(card)
    fpar.parallel_apply(lambda: None, **lanes.options)


@contextlib.contextmanager
def warned_once(lanes, match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
        hear_from(lanes)
    assert len(caught) == 1, [str(warning.message) for warning in caught]
    with pytest.warns(UserWarning, match=match):
        warnings.warn(caught[0].message, stacklevel=1)


@contextlib.contextmanager
def refused(lanes, match):
    with pytest.raises(RuntimeError, match=match):
        yield
        hear_from(lanes)
