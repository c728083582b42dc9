"""Run a user's function whole and split, and leave no trace of either run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._alerts import collected
from fpar._lanes.state.compare import same_values
from fpar._layout import Split
from fpar._maps import data_parallel
from fpar._moves import scatter
from fpar._testing.races import Lockstep, Watch
from fpar._testing.state import Change, SharedState
from fpar._torch.memory import is_ordinary
from fpar._torch.modules import observer
from fpar._trees.leaves import is_inexact, keep_subclass
from fpar._trees.mapping import map_together
from fpar._trees.structure import Prefix, Structure, flatten

CALLER = "assert_matches_one_device"
_PER_LANE = ("keep", "stack")  # Outputs under these rules have no one-device counterpart.


class Result(NamedTuple):
    """The output's leaves with their rules, the gradients by path, and the side effects."""

    leaves: list[Any]
    rules: list[Any]
    structure: Structure
    grads: dict[str, Tensor]
    changes: dict[str, Change]  # To the arguments, and to what the function can reach.
    called: set[int]  # The ids of the Modules that it ran by functional calls.
    temporary: list[str]  # The paths of shared objects that it changed and then changed back.

    def outputs(self) -> dict[str, Any]:
        named = zip(self.structure.paths(), self.leaves, self.rules)
        return {path: leaf for path, leaf, rule in named if rule not in _PER_LANE}


@dataclasses.dataclass(frozen=True)
class Trial:
    """A call of `data_parallel`.

    Attributes:
        home: The device of the unsplit call.
        state: What the function can reach. It is put back after every run.
        pieces: For each path in `params` that is scattered, its dimension and sizes.
        alerts: What the latest split call warned of or raised, about the Modules' state.
        all_params: Differentiate every floating leaf of `params`, not only those that ask for it.
    """

    fn: Callable[[Any, Any], Any]
    params: Any
    inputs: Any
    devices: Sequence[torch.device]
    home: torch.device
    options: dict[str, Any]
    state: SharedState
    pieces: dict[str, Split]
    alerts: list[str] = dataclasses.field(default_factory=list)
    all_params: bool = False

    def whole(self, seed: int = 0, keep: Callable[[Change], bool] | None = None) -> Result:
        """The unsplit call, in one lane so that `fn` may use collectives.

        The changes that `keep` accepts are left for the next run to start from.
        """
        watch = Watch(self.fn, self.state)

        def call(params: Any, inputs: Any) -> Any:
            dims: dict[str, Any] = {"in_dims": self.options.get("in_dims", 0), "out_dims": "keep"}
            return data_parallel(watch, params, inputs, [self.home], **dims)[0]

        def lay_out(output: Any) -> tuple[list[Any], list[Any], Structure]:
            dims = Prefix("out_dims", self.options.get("out_dims", 0))
            return flatten(output, CALLER, "output", dims, lambda _, rule: rule in _PER_LANE)

        with self._without_trace(seed, [], keep):
            result = self._run(call, lay_out)
        return result._replace(temporary=watch.temporary_changes(result.changes))

    def split(self, like: Result, keep: Callable[[Change], bool] | None = None) -> Result:
        """The split call, with its leaves in the order of `like`'s."""

        def call(params: Any, inputs: Any) -> Any:
            return self._in_lanes(Lockstep(self.fn), params, inputs, self.options)

        def lay_out(output: Any) -> tuple[list[Any], list[Any], Structure]:
            leaves = like.structure.align(output, "the unsplit call", "the split one", "")
            return leaves, like.rules, like.structure

        with self._without_trace(0, self.alerts, keep):
            return self._run(call, lay_out)

    def in_each_lane(self, like: Result, position: int) -> Tensor:
        """The values that the lanes give at one leaf, stacked."""

        def pick(params: Any, shard: Any) -> Any:
            return like.structure.align(self.fn(params, shard), "one lane", "another", "")[position]

        options: dict[str, Any] = {**self.options, "out_dims": "stack", "pad": None}
        with self._without_trace(0, []):
            return self._in_lanes(pick, *self._fresh_arguments(), options)

    def _in_lanes(self, fn: Any, params: Any, inputs: Any, options: dict[str, Any]) -> Any:
        leaves, _, structure = flatten(params, CALLER, "params")
        for i, path in enumerate(structure.paths() if self.pieces else ()):
            if split := self.pieces.get(path):
                leaves[i] = scatter(leaves[i], self.devices, dim=split.dim, sizes=split.sizes)
        return data_parallel(fn, structure.build(leaves), inputs, self.devices, **options)

    def _run(self, call: Callable[..., Any], lay_out: Callable[..., Any]) -> Result:
        params, inputs = self._fresh_arguments()
        leaves, rules, structure = lay_out(call(params, inputs))
        changes = self.state.changes() | _written(params, self.params)
        result = Result(leaves, rules, structure, {}, changes, self.state.called, [])
        sources = {**_trainable(params, "params"), **_trainable(inputs, "inputs")}
        grads = _gradients(list(result.outputs().values()), sources)
        # An output may be a tensor that is about to be put back as it was.
        leaves = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return result._replace(leaves=leaves, grads=grads)

    def _fresh_arguments(self) -> tuple[Any, Any]:
        return _copy(self.params, self.all_params), _copy(self.inputs, False)

    @contextlib.contextmanager
    def _without_trace(
        self, seed: int, alerts: list[str], keep: Callable[[Change], bool] | None = None
    ) -> Iterator[None]:
        """A context after which the shared state and the random generators are as they were."""
        random_state = torch.get_rng_state()
        tokens = collected.set(alerts), observer.set(self.state.note_call)
        try:
            torch.set_rng_state(torch.Generator().manual_seed(seed).get_state())
            if seed:
                self.state.reseed(seed)
            with torch.inference_mode(False), torch.enable_grad():
                yield
        finally:
            collected.reset(tokens[0])
            observer.reset(tokens[1])
            torch.set_rng_state(random_state)
            self.state.restore(keep)


def _written(copies: Any, params: Any) -> dict[str, Change]:
    """The changes that Modules have made to the copies of `params`."""
    leaves, _, structure = flatten(copies, CALLER, "params")
    return {
        path: Change(None, None, old.detach(), new.detach(), True)
        for path, old, new in zip(structure.paths(), flatten(params, CALLER, "params")[0], leaves)
        if isinstance(new, Tensor)
        and is_ordinary(new)
        and not new.is_meta
        and not same_values(old, new)
    }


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
