"""A tensor that has a shape but no memory, and gets its values each time that an op needs them.

The class works below autograd, autocast and the transforms, so those treat it as any other tensor.
In particular, autograd saves the lazy tensor itself for backward, and never its values. Views and
casts of it are lazy too, so that a transposed or autocast weight is not kept either.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from fpar._torch.compiling import never_compiled

aten = torch.ops.aten
_STATISTICS, _IS_TRAINING = ("running_mean", "running_var"), ("training", "use_input_stats")
# A wrapper would not have the flags that these views set.
_NOT_DEFERRED = {aten._conj.default, aten._neg_view.default}
_Replay = Callable[[Tensor], Tensor]


class Source:
    """The values that a lazy tensor and its views share.

    Args:
        name: What they are, for errors.
        load: Returns them. Nobody may write to its result.
        is_copy: Whether the result of `load` is a new tensor, to which an op may write after all.
    """

    def __init__(self, name: str, load: Callable[[], Tensor], is_copy: bool = False) -> None:
        self.name, self.load, self._is_copy = name, load, is_copy

    def before_write(self, changes_shape: bool) -> None:
        """Keep the values from now on, because an op is about to change them."""
        if changes_shape or not self._is_copy:
            raise write_error(f"{self.name}, or a view or cast of it, was modified")
        kept = self.load()
        self.load = lambda: kept


def write_error(what_happened: str) -> RuntimeError:
    """Return the error for a write to a sharded tensor, given the start of its message."""
    return RuntimeError(
        f"{what_happened} in place, but it is sharded, so the function has only a temporary copy "
        "of it. Clone it first, or leave it out of fpar.shard if it is state that the function "
        "updates."
    )


class LazyTensor(Tensor):
    """See the module's docstring. Make one with `lazy_tensor`."""

    _source: Source
    _views: tuple[_Replay, ...]  # They turn the source's values into this tensor's.
    _meta: Tensor  # This has the shape and strides.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, ops arrive here before they are decomposed. Nested tensors have
        # kernels of their own for those.
        is_nested = lambda arg: isinstance(arg, Tensor) and arg.is_nested
        if torch.is_inference_mode_enabled() and not any(map(is_nested, args)):
            result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        first, *rest = args or (None,)
        if type(first) is LazyTensor:
            if (
                func.is_view
                and func not in _NOT_DEFERRED
                and not any(isinstance(x, Tensor) for x in rest)
            ):
                return _view(func, first, rest, kwargs)
            if func is aten._to_copy.default and kwargs.get("device") in (None, first.device):
                return _cast(first, kwargs)
            name = func._schema.name
            if name.startswith("aten::new_") or (name.endswith("_like") and first.is_contiguous()):
                blank = torch.empty((), dtype=first.dtype, device=first.device)
                args = blank.expand(first.shape), *rest  # These ops do not need the values.
        for tensor in _written(func, args, kwargs):
            tensor._source.before_write(changes_shape=torch.Tag.inplace_view in func.tags)
        plain_args, plain_kwargs = tree_map_only(LazyTensor, values_of, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        return first if func._schema.is_mutable and result is plain_args[0] else result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # The values are not shown, because a debugger's own thread could not fetch them.
        return f"sharded tensor({self._source.name}, size={tuple(self.shape)}, dtype={self.dtype})"

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, _: Tensor) -> None:  # An assignment does not reach `__torch_dispatch__`.
        self._source.before_write(changes_shape=True)

    def __format__(self, spec: str) -> str:
        return format(self.detach().clone(), spec)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def lazy_tensor(
    source: Source, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> LazyTensor:
    """Return a lazy tensor for a source whose values are contiguous."""
    return _make(source, (), torch.empty(shape, dtype=dtype, device="meta"), device)


def materialized(tensor: Tensor) -> Tensor:
    """Return an ordinary copy of a lazy tensor, and any other tensor as it is."""
    return tensor.clone() if type(tensor) is LazyTensor else tensor


def source_of(tensor: LazyTensor) -> Source:
    return tensor._source


def values_of(tensor: LazyTensor) -> Tensor:
    values = tensor._source.load()
    for view in tensor._views:
        values = view(values)
    return values


def _make(
    source: Source, views: tuple[_Replay, ...], meta: Tensor, device: torch.device
) -> LazyTensor:
    tensor: LazyTensor = Tensor._make_wrapper_subclass(
        LazyTensor,
        meta.shape,
        meta.stride(),
        meta.storage_offset(),
        dtype=meta.dtype,
        device=device,
    )
    tensor._source, tensor._views, tensor._meta = source, views, meta
    return tensor


def _view(func: OpOverload, base: LazyTensor, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Return the lazy result of a view op, which may be a list of views."""

    def lazy(meta: Tensor, replay: _Replay) -> LazyTensor:
        # A view of an ordinary tensor is not an inference tensor, even in inference mode.
        with torch.inference_mode(base.is_inference()):
            return _make(base._source, (*base._views, replay), meta, base.device)

    replay = lambda values: func(values, *args, **kwargs)
    if isinstance(result := replay(base._meta), Tensor):
        return lazy(result, replay)
    part = lambda i: lambda values: replay(values)[i]
    return [lazy(meta, part(i)) for i, meta in enumerate(result)]


def _cast(original: LazyTensor, kwargs: dict[str, Any]) -> LazyTensor:
    source = original._source
    if source._is_copy:  # It could be written later, and this copy must not see that.
        return aten._to_copy.default(values_of(original), **kwargs)
    meta = aten._to_copy.default(original._meta, **{**kwargs, "device": None})
    # This is a second object for the same values, so that the copy keeps no autograd node alive.
    unlinked = _make(source, original._views, original._meta, original.device)
    load = lambda: aten._to_copy.default(values_of(unlinked), **kwargs)
    return _make(Source(source.name, load, is_copy=True), (), meta, original.device)


def _written(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[LazyTensor]:
    """Yield the lazy tensors that the op writes to."""
    schema = func._schema
    if not schema.is_mutable and "norm" not in schema.name:
        return
    given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
    # Batch norm updates its statistics, although its schema does not say so.
    is_training = any(given.get(name) for name in _IS_TRAINING) and "backward" not in schema.name
    for argument in schema.arguments:
        if argument.is_write or (is_training and argument.name in _STATISTICS):
            yield from (x for x in tree_leaves(given.get(argument.name)) if type(x) is LazyTensor)
