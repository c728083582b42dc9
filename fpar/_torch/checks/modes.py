"""Checks of torch.func's transforms, and of the thread-local modes that lanes inherit."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode

from fpar._torch import checkpoints, linear, settings, switches, transforms
from fpar._torch.checks.samples import sample
from fpar._torch.compatibility import require
from fpar._torch.context import Context


class _Negate(linear.LocalLinear):
    def run(self, columns: linear.Columns) -> linear.Columns:
        require(not transforms.depth(), "a transform cannot be removed from the stack")
        return [[tensor.neg() for tensor in column] for column in columns]

    def transpose(self, grads: linear.Gradients) -> linear.Gradients:
        return [[None if grad is None else grad.neg() for grad in column] for column in grads]


def check_transforms() -> None:
    """Run a linear op under vmap, reverse mode and functionalize."""

    def negate(tensor: Tensor) -> Tensor:
        require(transforms.depth() == 1, "the transform stack has the wrong depth")
        require(transforms.versions([tensor]) == [0], "a wrapped tensor's version cannot be read")
        with transforms.untransformed():
            require(not transforms.depth(), "transforms cannot be suspended")
        return linear.apply(_Negate(), [[tensor]])[0][0]

    def unwrap_and_negate(tensor: Tensor) -> Tensor:
        inner = transforms.unwrapped(tensor)
        require(inner is not tensor and inner.shape == (2,), "a wrapper cannot be removed")
        before = transforms.versions([copy := tensor.clone()])
        copy.neg_()
        require(transforms.versions([copy]) != before, "a write under a transform is not counted")
        return negate(transforms.rewrapped(inner, like=tensor))

    results = (
        torch.vmap(unwrap_and_negate)(sample()),
        torch.func.vjp(unwrap_and_negate, sample())[0],
        # An in-place op under functionalize would import sympy, which takes 0.3 s.
        torch.func.functionalize(negate)(sample()),
    )
    for result in results:
        require(result.tolist() == [-1, -1], "an op gives the wrong result under a transform")


def check_settings() -> None:
    switches.read_switches()  # They are process-wide, so it is not safe to try setting them.
    with torch.no_grad():
        wanted = settings.read_settings()
    before = settings.apply_settings(wanted)
    applied = not torch.is_grad_enabled()
    settings.apply_settings(before)
    require(applied, "grad mode cannot be copied to another thread")


def check_context() -> None:
    """Take a snapshot under some modes, leave them, and look for them when it is restored."""
    hooks = (lambda tensor: tensor), (lambda tensor: tensor)
    seen: list[object] = []

    class Recorder(BaseTorchFunctionMode):
        def __torch_function__(self, *args: object, **kwargs: object) -> object:
            seen.append(self)
            return super().__torch_function__(*args, **kwargs)

    def look() -> None:
        require(transforms.depth() == 1, "transforms cannot be copied to another thread")
        require(checkpoints.saving_is_hooked() == hooks, "saved-tensor hooks cannot be copied")
        seen.clear()
        sample()
        require(seen, "torch function modes cannot be copied to another thread")

    def take_snapshot(tensor: Tensor) -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(*hooks), Recorder():
            snapshot = Context()
        with transforms.untransformed():
            snapshot.run(False, look)
        return tensor

    torch.vmap(take_snapshot)(sample())
