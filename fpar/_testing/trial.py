"""Run a user's function whole and split, and leave no trace of either run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._maps import data_parallel, parallel_apply
from fpar._trees.leaves import is_inexact, keep_subclass
from fpar._trees.mapping import map_together
from fpar._trees.structure import Prefix, Structure, flatten

CALLER = "assert_matches_one_device"
_PER_LANE = ("keep", "stack")  # Outputs under these rules have no one-device counterpart.


class Result(NamedTuple):
    """The output's leaves with their rules, and the gradients by path."""

    leaves: list[Any]
    rules: list[Any]
    structure: Structure
    grads: dict[str, Tensor]

    def outputs(self) -> dict[str, Any]:
        named = zip(self.structure.paths(), self.leaves, self.rules)
        return {path: leaf for path, leaf, rule in named if rule not in _PER_LANE}


@dataclasses.dataclass(frozen=True)
class Trial:
    """A call of `data_parallel`.

    Attributes:
        home: The device of the unsplit call.
        all_params: Differentiate every floating leaf of `params`, not only those that ask for it.
    """

    fn: Callable[[Any, Any], Any]
    params: Any
    inputs: Any
    devices: Sequence[torch.device]
    home: torch.device
    options: dict[str, Any]
    all_params: bool = False

    def whole(self, seed: int = 0) -> Result:
        """The unsplit call. It runs in one lane, so that `fn` may use collectives."""

        def call(params: Any, inputs: Any) -> Any:
            dims: dict[str, Any] = {"in_dims": self.options.get("in_dims", 0), "out_dims": "keep"}
            return data_parallel(self.fn, params, inputs, [self.home], **dims)[0]

        def lay_out(output: Any) -> tuple[list[Any], list[Any], Structure]:
            dims = Prefix("out_dims", self.options.get("out_dims", 0))
            return flatten(output, CALLER, "output", dims, lambda _, rule: rule in _PER_LANE)

        return self._run(call, lay_out, seed)

    def split(self, like: Result) -> Result:
        """The split call, with its leaves in the order of `like`'s."""

        def call(params: Any, inputs: Any) -> Any:
            return data_parallel(self.fn, params, inputs, self.devices, **self.options)

        def lay_out(output: Any) -> tuple[list[Any], list[Any], Structure]:
            leaves = like.structure.align(output, "the unsplit call", "the split one", "")
            return leaves, like.rules, like.structure

        return self._run(call, lay_out, 0)

    def in_each_lane(self, like: Result, position: int) -> Tensor:
        """The values that the lanes give at one leaf, stacked."""

        def pick(params: Any, shard: Any) -> Any:
            return like.structure.align(self.fn(params, shard), "one lane", "another", "")[position]

        options: dict[str, Any] = {**self.options, "out_dims": "stack", "pad": None}
        run = lambda: data_parallel(pick, *self._fresh_arguments(), self.devices, **options)
        return _without_trace(run, self.home, 0)

    def _run(self, call: Callable[..., Any], lay_out: Callable[..., Any], seed: int) -> Result:
        def run() -> Result:
            params, inputs = self._fresh_arguments()
            leaves, rules, structure = lay_out(call(params, inputs))
            result = Result(leaves, rules, structure, {})
            sources = {**_trainable(params, "params"), **_trainable(inputs, "inputs")}
            return result._replace(grads=_gradients(list(result.outputs().values()), sources))

        return _without_trace(run, self.home, seed)

    def _fresh_arguments(self) -> tuple[Any, Any]:
        return _copy(self.params, self.all_params), _copy(self.inputs, False)


def _copy(tree: Any, train_all: bool) -> Any:
    def copy(tensor: Tensor) -> Tensor:
        train = tensor.requires_grad or (train_all and is_inexact(tensor))
        return keep_subclass(tensor.detach().clone(), tensor).requires_grad_(train)

    return map_together(lambda tensors: list(map(copy, tensors)), tree, CALLER)


def _trainable(tree: Any, name: str) -> dict[str, Tensor]:
    leaves, _, structure = flatten(tree, CALLER, name)
    named = zip(structure.paths(), leaves)
    return {path: x for path, x in named if isinstance(x, Tensor) and x.requires_grad}


def _gradients(outputs: list[Any], sources: dict[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of a fixed random mixture of the outputs. A plain sum would hide faults."""
    terms = []
    for seed, output in enumerate(outputs):
        if isinstance(output, Tensor) and output.requires_grad:
            values = dense(output)
            generator = torch.Generator().manual_seed(seed)
            mixture = torch.rand(values.shape, generator=generator, device="cpu") + 0.5
            terms.append((values * mixture.to(values.device)).real.sum().cpu())
    grads: Sequence[Tensor | None] = [None] * len(sources)
    if terms and sources:
        grads = torch.autograd.grad(terms, list(sources.values()), allow_unused=True)
    named = zip(sources.items(), grads)
    return {path: torch.zeros_like(x) if grad is None else grad for (path, x), grad in named}


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0)
    return tensor.to_dense()


class _Discard(Exception):
    """Ends a map with an error, since then it updates no buffer."""


def _without_trace(run: Callable[[], Any], device: torch.device, seed: int) -> Any:
    """`run()`, in a lane whose generator and whose copies of the buffers are thrown away."""
    outcome: dict[str, Any] = {}

    def first() -> None:
        torch.manual_seed(seed)
        try:
            outcome["result"] = run()
        except Exception as error:
            outcome["error"] = error
        raise _Discard

    # A lone lane would work on the buffers themselves.
    lanes = [first, lambda: None]
    state = torch.get_rng_state()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            parallel_apply(lanes, devices=[device, device])
    except _Discard:
        pass
    finally:
        torch.set_rng_state(state)
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["result"]
