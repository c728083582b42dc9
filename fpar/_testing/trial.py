"""Run a user's function unsplit and split, and undo the side effects of each run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._alerts import collected
from fpar._devices.grid import Grid
from fpar._lanes.state.compare import same_values
from fpar._layout import LeafLayout
from fpar._maps import data_parallel
from fpar._mesh import arrange, grid_of
from fpar._moves import gather, scatter
from fpar._shards import Shards
from fpar._testing.races import Lockstep, TemporaryChangeWatcher
from fpar._testing.state import Change, SharedState
from fpar._torch.memory import is_ordinary
from fpar._torch.modules import observer
from fpar._trees.containers import open_container
from fpar._trees.dims import by_axis
from fpar._trees.leaves import is_inexact, keep_subclass
from fpar._trees.mapping import map_together
from fpar._trees.structure import Prefix, Structure, flatten

CALLER = "assert_matches_one_device"
_PER_LANE = ("keep", "stack")  # Outputs with these `out_dims` have no one-device counterpart.
_Flattened = tuple[list[Any], list[Any], Structure]  # Leaves, their rules, and their structure.


class Piece(NamedTuple):
    """The options with which `scatter` splits a leaf as the user's was split."""

    dim: Any
    sizes: list[int]

    @classmethod
    def of(cls, leaf: LeafLayout, grid: Grid) -> Piece:
        axes, sizes = min(leaf.cuts().values())
        return cls(leaf.rule(grid), [sizes[lane] for lane in grid.slices(axes)[0]])


class Result(NamedTuple):
    """The output, the gradients and the side effects of one run.

    Attributes:
        leaves: The leaves of the output.
        rules: The entry of `out_dims` that applies to each leaf.
        grads: The gradients of the arguments, by path.
        changes: The changes to the arguments and to objects that the function can reach, by path.
        called: The ids of the Modules that the function ran through a functional call.
        temporary: The paths of shared objects that the function changed and then changed back.
    """

    leaves: list[Any]
    rules: list[Any]
    structure: Structure
    grads: dict[str, Tensor]
    changes: dict[str, Change]
    called: set[int]
    temporary: list[str]

    def outputs(self) -> dict[str, Any]:
        """Return the leaves that have a one-device counterpart, by path."""
        named = zip(self.structure.paths(), self.leaves, self.rules)
        return {path: leaf for path, leaf, rule in named if not _is_per_lane(rule)}


@dataclasses.dataclass(frozen=True)
class Trial:
    """A call of `data_parallel` that can be repeated, either split or unsplit.

    Attributes:
        output_device: The device on which the unsplit call runs.
        options: The keyword arguments of `data_parallel`.
        state: The objects that the function can reach. They are restored after every run.
        pieces: How each scattered leaf of `params` was split, by path.
        alerts: The warnings and errors about the Modules' state from the split calls.
        all_params: Whether to differentiate every floating leaf of `params`, and not only those
            that require grad.
    """

    fn: Callable[[Any, Any], Any]
    params: Any
    inputs: Any
    devices: Sequence[torch.device]
    output_device: torch.device
    options: dict[str, Any]
    state: SharedState
    pieces: dict[str, Piece]
    alerts: list[str] = dataclasses.field(default_factory=list)
    all_params: bool = False

    def unsplit(self, seed: int = 0, keep: Callable[[Change], bool] | None = None) -> Result:
        """Run the function on the full batch. It runs in one lane, so that it may use collectives.

        Args:
            seed: The seed for the random generators.
            keep: Selects changes that are not undone, so that the next run starts from them.
        """
        watcher = TemporaryChangeWatcher(self.fn, self.state)

        def call(params: Any, inputs: Any) -> Any:
            dims: dict[str, Any] = {"in_dims": self.options.get("in_dims", 0), "out_dims": "keep"}
            grid = grid_of(self.devices)
            one = arrange((self.output_device,), grid._replace(sizes=(1,) * len(grid.sizes)))
            return data_parallel(watcher, params, inputs, one, **dims)[0]

        def flatten_output(output: Any) -> _Flattened:
            dims = Prefix("out_dims", self.options.get("out_dims", 0))
            return flatten(output, CALLER, "output", dims, lambda _, rule: _is_per_lane(rule))

        with self._isolated(seed, [], keep):
            result = self._run(call, flatten_output)
        return result._replace(temporary=watcher.temporary_changes(result.changes))

    def split(self, like: Result, keep: Callable[[Change], bool] | None = None) -> Result:
        """Run the function split across the devices, and order the leaves as in `like`."""

        def call(params: Any, inputs: Any) -> Any:
            return self._in_lanes(Lockstep(self.fn), params, inputs, self.options)

        def flatten_output(output: Any) -> _Flattened:
            leaves = like.structure.align(output, "the unsplit call", "the split one", "")
            return leaves, like.rules, like.structure

        with self._isolated(0, self.alerts, keep):
            return self._run(call, flatten_output)

    def in_each_lane(self, like: Result, position: int) -> Tensor:
        """Run the function split, and stack the lanes' values of the output leaf at `position`."""

        def pick(params: Any, shard: Any) -> Any:
            return like.structure.align(self.fn(params, shard), "one lane", "another", "")[position]

        options: dict[str, Any] = {**self.options, "out_dims": "stack", "pad": None}
        with self._isolated(0, []):
            return self._in_lanes(pick, *self._fresh_arguments(), options)

    def _in_lanes(
        self, fn: Callable[[Any, Any], Any], params: Any, inputs: Any, options: dict[str, Any]
    ) -> Any:
        """Call `data_parallel`, after scattering the parameters that the user had scattered."""
        made: dict[str, tuple[Any, Shards[Any]]] = {}
        pieces = self._scattered(params, "params", made) if self.pieces else params
        result = data_parallel(fn, pieces, inputs, self.devices, **options)
        # A Module may have updated the pieces of a buffer.
        for path, (whole, shards) in made.items():
            if isinstance(whole, Tensor):
                with torch.no_grad():
                    whole.data.copy_(gather(shards, dim=self.pieces[path].dim))
        return result

    def _scattered(self, node: Any, path: str, made: dict[str, tuple[Any, Shards[Any]]]) -> Any:
        if piece := self.pieces.get(path):
            made[path] = node, scatter(node, self.devices, dim=piece.dim, sizes=piece.sizes)
            return made[path][1]
        if (opened := open_container(node)) is None:
            return node
        container, children = opened
        paths = [path + container.label(i) for i in range(len(children))]
        return container.build([self._scattered(*pair, made) for pair in zip(children, paths)])

    def _run(
        self, call: Callable[[Any, Any], Any], flatten_output: Callable[[Any], _Flattened]
    ) -> Result:
        params, inputs = self._fresh_arguments()
        leaves, rules, structure = flatten_output(call(params, inputs))
        changes = self.state.changes() | _changed_params(params, self.params)
        result = Result(leaves, rules, structure, {}, changes, self.state.called, [])
        sources = {**_trainable(params, "params"), **_trainable(inputs, "inputs")}
        grads = _gradients(list(result.outputs().values()), sources)
        # Copy the outputs, because one may be a shared tensor that is about to be restored.
        leaves = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return result._replace(leaves=leaves, grads=grads)

    def _fresh_arguments(self) -> tuple[Any, Any]:
        return _copy(self.params, self.all_params), _copy(self.inputs, False)

    @contextlib.contextmanager
    def _isolated(
        self, seed: int, alerts: list[str], keep: Callable[[Change], bool] | None = None
    ) -> Iterator[None]:
        """Seed the generators and collect alerts, then restore the generators and shared state."""
        tokens = collected.set(alerts), observer.set(self.state.note_call)
        try:
            with _seeded(self.output_device, seed):
                if seed:
                    self.state.reseed(seed)
                with torch.inference_mode(False), torch.enable_grad():
                    yield
        finally:
            collected.reset(tokens[0])
            observer.reset(tokens[1])
            self.state.restore(keep)


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the CPU's generator and that of the unsplit call's device, and then restore them."""
    seeded_state = lambda device: torch.Generator(device).manual_seed(seed).get_state()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.set_rng_state(seeded_state("cpu"))
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(seeded_state(device), device)
        yield


def _is_per_lane(rule: Any) -> bool:
    return any(value in _PER_LANE for value in by_axis(rule).values())


def _changed_params(copies: Any, params: Any) -> dict[str, Change]:
    """Return the changes that Modules have made to `copies`, which were copied from `params`."""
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
    """Return the gradients of a fixed, randomly weighted sum of the outputs.

    An unweighted sum would hide faults, such as rows that come back in the wrong order.
    """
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
    """Convert a sparse or nested tensor to a dense one."""
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0)
    return tensor.to_dense()
