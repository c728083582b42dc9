"""Give chosen Modules the rows of all lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn

from fpar._collectives.axis import BATCH_AXES
from fpar._collectives.operands import Operands
from fpar._collectives.replay import has_all_rows, replayable, with_all_rows
from fpar._lanes.lane import current_lane
from fpar._partition.options import check_dims
from fpar._torch import checkpoints
from fpar._torch.copy_on_write import plain_classes
from fpar._torch.here import here
from fpar._torch.modules import call_on_replica, intercept
from fpar._torch.modules.labels import ORIGINAL, original_id
from fpar._torch.random import common_generators, propose_seed
from fpar._torch.transforms import is_differentiated, unwrapped
from fpar._trees import rows
from fpar._trees.structure import Prefix, flatten, is_single

_CALLER = "whole_batch"


def whole_batch(
    *modules: nn.Module | type[nn.Module], in_dims: Any = 0, out_dims: Any = 0
) -> AbstractContextManager[Any]:
    """Return a context manager in which these Modules get the whole batch in every lane.

    A softmax over four rows gives each row a quarter, even though three lanes share the rows:

    >>> softmax, x = torch.nn.Softmax(dim=0), torch.zeros(4)
    >>> with fpar.whole_batch(softmax):
    ...     fpar.data_parallel(fpar.functional(softmax), {}, x, ["cpu"] * 3)
    tensor([0.2500, 0.2500, 0.2500, 0.2500])

    Use it for a layer that combines rows or keeps statistics of them, such as a codebook, a
    quantization observer or a metric. When a lane calls the layer, fpar gathers the rows of all
    lanes. Each lane then computes what one device would, ends with the same state, and keeps its
    own rows of the result. Random draws inside the layer are the same in every lane.

    Enter the context either around a call such as `data_parallel`, or inside the function that it
    runs. Each call of one of these Modules is then a collective, so every lane must make it.
    Outside a lane, the Modules behave as usual.

    Args:
        *modules: The Modules that need the whole batch. A subclass of `nn.Module` stands for all
            of its instances.
        in_dims: The dimension that has the rows in the Module's tensor arguments, or `None` to
            pass an argument unchanged. A single value applies to all arguments. A tuple has one
            entry for each positional argument. A dict has positions and keyword names as its keys,
            and arguments that it leaves out use dimension 0. 0-d tensors and a Module's own
            parameters and buffers are always passed unchanged.
        out_dims: The dimension that has the rows in the Module's result, or `None` for a tensor
            that has no rows and that every lane should get in full. It is a single value, or a
            pytree prefix of the result.
    """
    if not modules:
        raise TypeError(f"{_CALLER}: pass the Modules, or classes of Module, that need all rows.")
    for position, module in enumerate(modules):
        if not issubclass(module if isinstance(module, type) else type(module), nn.Module):
            raise TypeError(
                f"{_CALLER}: modules[{position}] is {module!r:.60}, not a Module or a class of "
                "Module. Pass each as an argument of its own."
            )
    dims = [check_dims(in_dims, _CALLER, "in_dims", (None,))]
    dims.append(check_dims(out_dims, _CALLER, "out_dims", (None,)))
    for prefix in dims:
        if prefix.has_dims:
            raise TypeError(
                f"{_CALLER}: {prefix.option} has Dims, but the rows are always gathered over the "
                "batch axes. Use the dimension that has the rows, or None."
            )
    return _WholeBatch(modules, *dims)


class _Rows(NamedTuple):
    """Where a lane's rows are in a gathered tensor."""

    start: int
    length: int
    total: int


class _WholeBatch:
    """The context. It may be entered again, and by several lanes at once."""

    def __init__(self, modules: tuple[Any, ...], in_dims: Prefix, out_dims: Prefix) -> None:
        self._modules, self._in_dims, self._out_dims = modules, in_dims, out_dims
        self._classes = tuple(m for m in modules if isinstance(m, type))
        self._ids = {original_id(m) for m in modules if not isinstance(m, type)}
        self._outer = checkpoints.recomputations()  # These will enter the context again anyway.
        self._open: dict[int, list[AbstractContextManager[Any]]] = {}  # By lane.

    def _entered(self) -> AbstractContextManager[Any]:
        return intercept.intercepting(self._modules, self)

    def __enter__(self) -> None:
        context = self._entered()
        context.__enter__()
        self._open.setdefault(id(here.lane), []).append(context)

    def __exit__(self, *exception: Any) -> None:
        self._open[id(here.lane)].pop().__exit__(*exception)

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, self._classes) or original_id(module) in self._ids

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if here.lane is None and not here.replaying:
            return run(*args, **kwargs)
        if here.lane is not None and ORIGINAL not in vars(module):
            # It was called directly, and the lanes would all update that one Module.
            return call_on_replica(module, {}, "forward", args, kwargs)
        if has_all_rows():
            return run(*args, **kwargs)
        if checkpoints.in_reentrant_checkpoint():
            raise RuntimeError(
                f"{_CALLER}: a reentrant checkpoint would recompute this {type(module).__name__} "
                "from one shard alone. Pass use_reentrant=False to checkpoint."
            )
        checkpoints.in_recomputations(self, self._entered, self._outer)
        name = f"the arguments of {type(module).__name__}"
        arguments = dict(enumerate(args)) | kwargs
        leaves, dims, structure = flatten(
            arguments, _CALLER, name, self._dims_of(arguments, module)
        )
        batch = {i: _dim(leaves[i], dims[i], structure.path, i) for i in _with_rows(leaves, dims)}
        gathered, places, seed = _gather(
            [leaves[i] for i in batch], [*batch.values()], propose_seed()
        )
        for i, tensor in zip(batch, gathered):
            leaves[i] = leaves[i] if tensor is None else tensor
        arguments = structure.build(leaves)
        with with_all_rows(), common_generators(seed):
            result = run(*[arguments.pop(i) for i in range(len(args))], **arguments)
        intercept.note_all_rows(module)
        return self._own_rows(result, places, module) if places else result

    def _dims_of(self, arguments: dict[Any, Any], module: nn.Module) -> Prefix:
        dims = self._in_dims.value
        if is_single(dims):
            return self._in_dims
        if not isinstance(dims, dict):
            count = sum(isinstance(key, int) for key in arguments)
            if len(dims) != count:
                raise ValueError(
                    f"{_CALLER}: in_dims has {len(dims)} entries, but {type(module).__name__} was "
                    f"called with {count} positional arguments. Give one for each, or use a dict "
                    "by position and keyword."
                )
            dims = dict(enumerate(dims))
        return self._in_dims._replace(value={key: dims[key] for key in dims.keys() & arguments})

    def _own_rows(self, result: Any, places: list[_Rows], module: nn.Module) -> Any:
        name = f"the result of {type(module).__name__}"
        leaves, dims, structure = flatten(result, _CALLER, name, self._out_dims)
        by_total = {place.total: place for place in reversed(places)}
        for i, (leaf, dim) in enumerate(zip(leaves, dims)):
            if not isinstance(leaf, Tensor):
                continue
            if dim is None or leaf.ndim == 0:
                _check_counts_once(leaf, structure.path, i)
            elif place := by_total.get(leaf.shape[_dim(leaf, dim, structure.path, i, "out_dims")]):
                leaves[i] = leaf.narrow(dim, place.start, place.length)
            else:
                raise ValueError(
                    f"{_CALLER}: {structure.path(i)} has shape {tuple(leaf.shape)}, but the batch "
                    f"has {places[0].total} rows and out_dims is {dim} for it. Name the dimension "
                    "that has the rows in out_dims, or None if it has none."
                )
        return structure.build(leaves)


def _with_rows(leaves: list[Any], dims: list[Any]) -> Iterator[int]:
    for i, (leaf, dim) in enumerate(zip(leaves, dims)):
        if isinstance(leaf, Tensor) and leaf.ndim and dim is not None:
            yield i


def _is_weight(tensor: Tensor) -> bool:
    """A quantised layer gives its weight to the same kind of observer as its activations."""
    if isinstance(tensor, nn.Parameter) or type(tensor) in plain_classes:
        return True
    if (lane := current_lane()) is None:
        return False
    table = lane.module_state.table
    entry = table.entry_of(lane.index, unwrapped(tensor))
    return (
        entry is not None
        and entry.label.kind == "buffer"
        and not table.arguments.is_piece(entry.target)
    )


def _dim(
    leaf: Tensor, dim: int, path: Callable[[int], str], i: int, option: str = "in_dims"
) -> int:
    if not -leaf.ndim <= dim < leaf.ndim:
        raise ValueError(
            f"{_CALLER}: {option} is {dim} for {path(i)}, which has shape {tuple(leaf.shape)}. "
            "Name the dimension that has the rows, or None if it has none."
        )
    return dim % leaf.ndim


def _check_counts_once(leaf: Tensor, path: Callable[[int], str], i: int) -> None:
    if (lane := current_lane()) is not None and lane.call.sums_losses and is_differentiated(leaf):
        raise ValueError(
            f"{_CALLER}: {path(i)} has no rows, so every lane gets all of it, and with "
            'reduction="sum" it would count once for each lane. Use reduction="mean", or have the '
            "Module return one term for each row."
        )


@replayable
def _gather(
    tensors: list[Tensor], dims: list[int], seed: int
) -> tuple[list[Tensor | None], list[_Rows], int]:
    """Each tensor with the rows of all lanes, where this lane's are in those, and lane 0's seed.

    A Module's own tensor gives None. That is decided here, where a recomputation is told of it.
    """
    gathered: list[Tensor | None] = [None] * len(tensors)
    places: dict[int, _Rows] = {}
    batch = [i for i, tensor in enumerate(tensors) if not _is_weight(tensor)]
    if (lane := current_lane()) and len(lane.call.grid.sizes) > 1:
        partition = lane.call.partition
        if others := tuple(sorted({*partition.batch_axes} - {*partition.row_axes})):
            raise ValueError(
                f"{_CALLER}: it gathers rows, but the axis {partition.grid.describe(others)} "
                "splits another dimension of the batch. Split only the rows, or gather both "
                "dimensions yourself with all_gather."
            )
    options = f"in_dims={[dims[i] for i in batch]}"
    seed = Operands(_CALLER, (), BATCH_AXES, options).all_gather_object(seed)[0]
    for dim in sorted({dims[i] for i in batch}):
        # The names sort in this order, and errors show them.
        chosen = {f"tensor argument {i:3}": i for i in batch if dims[i] == dim}
        operands = Operands(_CALLER, {name: tensors[i] for name, i in chosen.items()}, BATCH_AXES)
        operands.check_dim("in_dims", dim, uneven=True)
        for i, parts in zip(chosen.values(), operands.all_gather()):
            sizes, rank = [part.shape[dim] for part in parts], operands.communicator.rank
            gathered[i] = rows.concatenate(parts, dim)
            places[i] = _Rows(sum(sizes[:rank]), sizes[rank], sum(sizes))
    return gathered, [places[i] for i in batch], seed
