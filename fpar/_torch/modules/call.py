"""`functional_call`, on a shell."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedTensorMixin
from torch.nn.utils import stateless
from torch.nn.utils._named_member_accessor import NamedMemberAccessor

from fpar._torch.here import here
from fpar._torch.modules import hooks
from fpar._torch.modules.shell import Shell

_installing = threading.Lock()
_torchs_call: Any = None
_REFUSED = (torch.jit.ScriptModule, torch.jit.ScriptFunction, nn.DataParallel)


def install() -> None:
    """Make `functional_call` work on a shell in lanes.

    It looks `stateless._functional_call` up at call time, so that one name covers every import.
    """
    global _torchs_call
    with _installing:
        if _torchs_call is None:
            _torchs_call = stateless._functional_call
            stateless._functional_call = _functional_call
            hooks.record_owners()


def _functional_call(
    module: nn.Module,
    parameters_and_buffers: dict[str, Tensor],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    given = parameters_and_buffers
    if here.lane is None or isinstance(module, _REFUSED):
        return _torchs_call(module, given, args, kwargs, tie_weights=tie_weights, strict=strict)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    return call_on_shell(module, given, "forward", args, kwargs or {}, tie_weights, strict)


def call_on_shell(
    module: nn.Module,
    given: dict[str, Any],
    method: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a method of `module` as if it held the `given` tensors, without touching it."""
    call = _Call(module, given, tie_weights, strict)
    values = call.start((*args, *kwargs.values()))
    root = call.shell.root
    run = root if method == "forward" else getattr(root, method)
    result = run(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))
    call.finish()
    return result


class _Call:
    """Fills a shell with the right tensors, and afterwards passes on what was assigned in it."""

    def __init__(self, module: nn.Module, given: dict[str, Any], tie: bool, strict: bool) -> None:
        self.lane, self.given, self.shell = here.lane, given, Shell(module)
        shell, slots = self.shell, self.shell.slots
        self.placed: dict[tuple[int, str], Any] = {}
        self.unslotted = [name for name in given if name not in slots]
        tied: dict[int, Any] = {}
        for name, value in given.items():
            if not isinstance(value, Tensor) and value is not None:
                raise TypeError(f"{value} is not an instance of torch.Tensor")
            if slot := slots.get(name):
                table, key, own = slot
                table[key] = self.placed[id(table), key] = value
                if tie and tied.setdefault(id(own), value) is not value:
                    stateless._untie_named_tensors_map(module, given)  # Raises torch's error.
        if len(given) - len(self.unslotted) < len(slots):
            for table, key, own in slots.values():
                if id(own) in tied:
                    table[key] = self.placed[id(table), key] = tied[id(own)]
        if strict:
            names = {n: s[2] for n, s in slots.items() if n in given or id(s[2]) in tied}
            if self.unslotted or len(names) < len(slots):
                names.update(dict.fromkeys(self.unslotted))
                with stateless._reparametrize_module(Shell(module).root, names, strict=True):
                    pass  # Raises torch's error.
        for name in self.unslotted:
            self._place_by_path(name)
        for name, (table, key, _) in slots.items():
            if isinstance(table[key], UninitializedTensorMixin):
                raise ValueError(
                    f"functional_call: {name} is not initialised, and each lane would draw its own. "
                    "Run the lazy Module once on one device, then take its parameters."
                )

    def _place_by_path(self, name: str) -> None:
        """Set a plain attribute, a parameter that is None, or a name that the Module lacks."""
        for prefix, _ in self.shell.scripted:
            if name.startswith(prefix):
                raise RuntimeError(
                    f"functional_call: {name} is in a ScriptModule, whose tensors cannot be "
                    "replaced for one lane. Use the eager Module or torch.compile."
                )
        path, _, key = name.rpartition(".")
        accessor = NamedMemberAccessor(self.shell.root)
        owner = accessor.get_submodule(path)
        if isinstance(getattr(type(owner), key, None), property):
            raise ValueError(
                f"functional_call: {name} is a property, and setting it would change the tensors "
                "that all lanes share. Pass those, by their names in named_parameters()."
            )
        accessor.swap_tensor(name, self.given[name], allow_missing=True)
        table = next((t for t in (owner._parameters, owner._buffers) if key in t), vars(owner))
        self.shell.slots[name] = table, key, self.given[name]
        self.placed[id(table), key] = self.given[name]

    def start(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        shell, lane, placed = self.shell, self.lane, self.placed
        self.buffers = [
            (module, twin, key, (id(table), key) not in placed)
            for module, twin in shell.pairs
            if (table := twin._buffers)
            for key in table
        ]
        if lane is not None:
            self._move()
        self.before = [twin._buffers[key] for _, twin, key, _ in self.buffers]
        args = shell.redirect(args, lane)
        shell.watch()
        return args

    def _move(self) -> None:
        shell, placed = self.shell, self.placed
        buffers = [entry for entry in self.buffers if entry[1]._buffers[entry[2]] is not None]
        skip = {id(twin._buffers) for _, twin, _, _ in buffers}
        left = [
            (table, key, own)
            for table, key, own in (*shell.slots.values(), *shell.attributes)
            if id(table) not in skip and (id(table), key) not in placed
        ]
        if left:
            for (table, key, _), moved in zip(left, self.lane.follow([s[2] for s in left])):
                table[key] = moved
        if buffers:
            adopted = self.lane.adopt(
                [twin._buffers[key] for _, twin, key, _ in buffers],
                [shared for *_, shared in buffers],
                [twin.training for _, twin, _, _ in buffers],
            )
            for (_, twin, key, shared), private in zip(buffers, adopted):
                twin._buffers[key] = private
                if not shared:
                    placed[id(twin._buffers), key] = private

    def finish(self) -> None:
        whole = True
        for (module, twin, key, shared), old in zip(self.buffers, self.before):
            if (new := twin._buffers.get(key)) is old:
                continue
            if self.lane is None:
                if shared:
                    module._buffers[key] = new
            elif _layout(new) == _layout(old):
                self.lane.rebind(old, new)
            elif key in twin._non_persistent_buffers_set:
                whole = False
            else:
                raise RuntimeError(
                    f"functional_call: {type(twin).__name__} changed its buffer {key!r} from "
                    f"{_layout(old)} to {_layout(new)}, so the lanes' values cannot be merged. If "
                    "it is a cache, register it with persistent=False."
                )
        assigned = {}
        for name in self.given:
            table, key, _ = self.shell.slots[name]
            if (new := table.get(key)) is not self.placed[id(table), key]:
                assigned[name] = new
        if assigned:
            if self.lane is not None:
                self.lane.take_turns()  # The other lanes may have this same dict.
            self.given.update(assigned)
        self.shell.publish(self.lane, whole)


def _layout(tensor: Tensor | None) -> tuple[tuple[int, ...], torch.dtype] | None:
    return None if tensor is None else (tuple(tensor.shape), tensor.dtype)
