"""Tensor classes that tell the lane before a write, so that it can give them memory of their own.

An *alias* is a second tensor object on the memory of a weight that the lanes share. Its class
overrides `.data` and the in-place methods, but not `__torch_function__`, so an op that only reads
it runs no Python code. A tensor has one of these classes only while a Module's call is running.

`torch._lazy_clone` would catch every kind of write, but it refuses the memory-mapped storage of a
pretrained model.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from fpar._torch.callers import called_by_compiler, called_by_first_run_check, called_by_parameter
from fpar._torch.compiling import never_compiled
from fpar._torch.here import here
from fpar._torch.transforms import untransformed, unwrapped

if TYPE_CHECKING:
    from fpar._torch.modules.protocols import AliasOwner

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_METHODS = [
    *{name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
    - {"requires_grad_", "detach_", "share_memory_"},
    *(f"__i{name}__" for name in _OPERATORS.split()),
    "__setitem__",
]
# These ops do not use a tensor's values. `__get__` is any property, such as `shape`.
_METADATA = frozenset({"__get__", "__len__", "dim", "numel", "size"})
_NO_OVERRIDE: Any = torch._C._disabled_torch_function_impl
_data: Any = Tensor.data
_grad: Any = Tensor.grad

plain_classes: dict[type, type] = {}  # For each class made here, the class that it stands for.
# These bypass the overrides.
set_class: Callable[[Tensor, type], None] = vars(object)["__class__"].__set__
data_of: Callable[[Tensor], Tensor] = _data.__get__
set_data: Callable[[Tensor, Tensor], None] = _data.__set__
_set_dict: Callable[[Tensor, dict[str, Any]], None] = vars(Tensor)["__dict__"].__set__


@functools.cache
def copy_on_write_class(kind: type, notes_reads: bool = False) -> type | None:
    """Return the class for an alias of a tensor of class `kind`.

    The result is None if `kind` overrides torch's ops, since an alias could not imitate that. With
    `notes_reads`, the class also tells the lane whenever an op uses the tensor's values.
    """
    base: Any = plain_classes.get(kind, kind)
    if base is not Tensor and (
        base.__torch_function__ is not _NO_OVERRIDE
        or base.__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        return None
    if base is not kind:
        return copy_on_write_class(base, notes_reads)
    members: dict[str, Any] = {
        name: _reporting_write(getattr(base, name)) for name in _IN_PLACE_METHODS
    }
    members |= {
        "__slots__": (),
        "__module__": base.__module__,
        "__torch_function__": classmethod(_report_reads) if notes_reads else _NO_OVERRIDE,
        "__setattr__": _set_attribute,
        "__deepcopy__": lambda self, memo: copy.deepcopy(_plain(self), memo),
        "__reduce_ex__": lambda self, protocol: _plain(self).__reduce_ex__(protocol),
        "data": property(_get_data, set_data),
        "grad": property(_get_grad, _grad.__set__),
        "detach": _detach,
        "requires_grad_": _set_requires_grad,
        "detach_": functools.partialmethod(_set_requires_grad, False),
    }
    if not issubclass(base, nn.Parameter):
        members["_is_param"] = property(_is_param, _become_parameter)
        # In these two methods, torch treats any subclass differently from Tensor itself.
        members["__repr__"] = lambda self: repr(_plain(self))
        members["__format__"] = lambda self, spec: format(_plain(self), spec)
    else:
        members["_is_param"] = property(lambda _: True, _become_parameter)
    made = type(base)(base.__name__, (base,), members)
    plain_classes[made] = base
    return made


def alias_of(tensor: Tensor, kind: type) -> Tensor:
    """Return a new object of class `kind` with the memory, version and attributes of `tensor`.

    Call this with grad enabled. The alias must be part of the tensor's graph even under `no_grad`,
    because the Module may enable grad by itself.
    """
    alias: Tensor = tensor.as_subclass(kind)
    _set_dict(alias, tensor.__dict__)
    return alias


def move_to_memory(alias: Tensor, memory: Tensor, own_version: bool) -> Tensor | None:
    """Make `alias` use the memory of a plain tensor, and keep its place in the graph.

    An alias shares its version counter with its source and with the other lanes' aliases, so an
    in-place method would invalidate all that they have saved for backward. With `own_version`, the
    alias gets a new counter.

    That needs a new tensor inside the same Python object, and so does an alias that is an inference
    tensor or inside a transform. In those cases, the result is another Python object that holds the
    old tensor. Otherwise the result is None.
    """
    is_plain = unwrapped(alias) is alias
    if is_plain and not (own_version or alias.is_inference()):
        with untransformed():
            set_data(alias, memory)
        return None
    with torch.inference_mode(False), torch.enable_grad():
        if is_plain:
            with untransformed():
                new = Tensor.clone(alias)
        else:
            new = Tensor.clone(alias)
        with untransformed():
            set_data(unwrapped(new), memory)
    swap_contents(alias, new)
    return new


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange the tensors inside two Python objects. What autograd has saved is unaffected."""
    # Autocast's cache holds weak references to tensors, and torch refuses to swap those.
    torch.clear_autocast_cache()
    torch._C._swap_tensor_impl(first, second)


def _owner(tensor: Tensor) -> AliasOwner | None:
    """Return the owner of an alias, if the lane that this thread is running made it."""
    lane = here.lane
    return None if lane is None else lane.module_state.owner_of(tensor)


def _plain(tensor: Tensor) -> Tensor:
    """Return a detached tensor of the ordinary class, to be printed, copied or pickled."""
    with torch.enable_grad():
        plain = alias_of(Tensor.detach(tensor), plain_classes[type(tensor)])
    return plain.requires_grad_(tensor.requires_grad)


def _stop_compiling() -> None:
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break("fpar gives each lane its own copy of a weight that it writes")


def _reporting_write(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    @never_compiled
    def write(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        _stop_compiling()
        if aliases := _owner(self):
            aliases.before_write(self, in_place=True)
        return method(self, *args, **kwargs)

    return write


@never_compiled
def _get_data(self: Tensor) -> Tensor:
    _stop_compiling()
    if not called_by_compiler() and (aliases := _owner(self)):
        aliases.before_write(self, in_place=False)
    return data_of(self)


@never_compiled
def _get_grad(self: Tensor) -> Tensor | None:
    """Return the alias's gradient, or else that of the caller's tensor, as `zero_grad` expects."""
    _stop_compiling()
    own = _grad.__get__(self) if self.is_leaf or self.retains_grad else None
    if own is not None or called_by_compiler() or not (aliases := _owner(self)):
        return own
    origin = aliases.origin(self)
    return None if origin is self else origin.grad


@never_compiled
def _set_attribute(self: Tensor, name: str, value: Any) -> None:
    _stop_compiling()
    aliases = _owner(self) if name in ("data", "grad", "requires_grad") else None
    if aliases and name == "requires_grad":
        return aliases.set_requires_grad(self, value)
    if aliases and name == "data":
        aliases.before_write(self, in_place=False)
    elif aliases and value is None and (origin := aliases.origin(self)) is not self:
        # Keep the gradient alive until the setter has returned. Freeing it inside the setter would
        # release the GIL while other lanes may be reading the field.
        gradient, origin.grad = origin.grad, None
        del gradient
    object.__setattr__(self, name, value)


def _set_requires_grad(self: Tensor, requires_grad: bool = True) -> Tensor:
    self.requires_grad = requires_grad
    return self


@never_compiled
def _detach(self: Tensor) -> Tensor:
    detached = Tensor.detach(self)
    if not torch.compiler.is_dynamo_compiling() and called_by_parameter():
        # `Parameter(self)` requires `detach` to keep the class. It then sets `_is_param`.
        set_class(detached, type(self))
    return detached


def _become_parameter(self: Tensor, _: bool) -> None:
    set_class(self, nn.Parameter)


def _is_param(self: Tensor) -> bool:
    # `isinstance(tensor, Parameter)` reads this property. The first run of a compiled graph refuses
    # every subclass of Tensor that is not a Parameter, so there the alias claims to be one.
    return called_by_first_run_check()


def notes_reads(value: object) -> bool:
    """Return whether `value` is an alias whose lane has to know when it is read."""
    kind: type = type(value)
    return kind in plain_classes and kind is copy_on_write_class(kind, True)


def note_read(alias: Tensor) -> None:
    if aliases := _owner(alias):
        aliases.read.add(id(alias))


@never_compiled
def _report_reads(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_function__` that tells the lane which aliases an op reads."""
    kwargs = kwargs or {}
    if not torch.compiler.is_dynamo_compiling():
        leaves: list[Any] = _pytree.tree_leaves((args, kwargs))
        tensor: Any
        for tensor in leaves if not called_by_compiler() else ():
            if issubclass(type(tensor), cls) and _uses_values(func, tensor, args):
                note_read(tensor)
        if len(types) > 1:
            # Another subclass would refuse an op with an override that it does not know.
            for tensor in (leaf for leaf in leaves if type(leaf) is cls):
                set_class(tensor, copy_on_write_class(cls))  # type: ignore[arg-type]
            return func(*args, **kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _uses_values(func: Callable[..., Any], tensor: Tensor, args: tuple[Any, ...]) -> bool:
    """Return whether the op's result depends on more than the tensor's shape, dtype and device."""
    name = getattr(func, "__name__", "")
    if name == "to" or name.endswith("_as"):
        return tensor is args[0]
    return not (name in _METADATA or name.startswith("new_") or name.endswith("_like"))
