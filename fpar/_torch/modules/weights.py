"""Putting the given tensors into a shell, and passing on what the call assigned in their place."""

from __future__ import annotations

from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.nn.utils import stateless
from torch.nn.utils._named_member_accessor import NamedMemberAccessor

from fpar._torch.modules.shell import Shell, Slot, State

_LAZY = frozenset({UninitializedParameter, UninitializedBuffer})
_USUAL = frozenset({Tensor, nn.Parameter})


class Weights:
    """The tensors of one call."""

    def __init__(self, shell: Shell, given: dict[str, Any]) -> None:
        self._shell, self._given, self._lane = shell, given, shell.lane
        self._buffers: list[tuple[nn.Module, State, str, Any]] = []

    def place(self, module: nn.Module, tie: bool, strict: bool) -> None:
        """Fill the shell as `functional_call` would fill `module`, with torch's errors."""
        slots, given = self._shell.slots, self._given
        if not _USUAL.issuperset(map(type, given.values())):
            _check(given)
        tied: dict[int, Any] = {}
        others = []
        for name, value in given.items():
            if slot := slots.get(name):
                table, key, own = slot
                table[key] = value
                if tie and tied.setdefault(id(own), value) is not value:
                    stateless._untie_named_tensors_map(module, given)  # Raises.
            else:
                others.append(name)
        left = {}
        if len(given) - len(others) < len(slots):
            for name, slot in slots.items():
                if name not in given:
                    table, key, own = slot
                    if id(own) in tied:
                        table[key] = tied[id(own)]
                    elif table[key] is own:
                        left[name] = slot
        if strict and (others or left):
            with stateless._reparametrize_module(
                Shell(module, None).root, dict(given), tie, strict
            ):
                pass  # Raises.
        if left and not _LAZY.isdisjoint([type(own) for _, _, own in left.values()]):
            _check({name: own for name, (_, _, own) in left.items()})
        for name in others:
            slots[name] = self._place_by_path(name)
        if left or self._shell.buffered or self._shell.attributes:
            self._localise([*left.values()])
        self._placed = [(slot := slots[name])[0].get(slot[1]) for name in given]
        self._size = sum(map(len, self._shell.tables))

    def _place_by_path(self, name: str) -> Slot:
        """Set a plain attribute, a parameter that is None, or a name that the Module lacks."""
        if name.startswith(tuple(self._shell.scripted)):
            raise RuntimeError(
                f"functional_call: {name} is in a ScriptModule, whose tensors cannot be "
                "replaced for one call alone. Use the eager Module or torch.compile."
            )
        path, _, key = name.rpartition(".")
        accessor = NamedMemberAccessor(self._shell.root)
        owner = accessor.get_submodule(path)
        if isinstance(getattr(type(owner), key, None), property):
            raise ValueError(
                f"functional_call: {name} is a property, and setting it would change the tensors "
                "that all lanes share. Pass those, by their names in named_parameters()."
            )
        accessor.swap_tensor(name, self._given[name], allow_missing=True)
        table = next((t for t in (owner._parameters, owner._buffers) if key in t), vars(owner))
        self._shell.weights.add((id(table), key))
        return table, key, None

    def _localise(self, left: list[Slot]) -> None:
        """Bring the Module's own tensors to the lane, and give it buffers that it may write."""
        shell, lane = self._shell, self._lane
        self._buffers = [
            (module, state, key, tensor)
            for module, state in shell.buffered
            for key, tensor in state["_buffers"].items()
        ]
        self._shared = {id(own) for _, _, own in left}
        if lane is None:
            return
        if self._buffers:
            tables = {id(state["_buffers"]) for _, state in shell.buffered}
            left = [slot for slot in left if id(slot[0]) not in tables]
        if shell.attributes:
            named = {(id(t), k) for t, k, own in shell.slots.values() if own is None}
            left += [slot for slot in shell.attributes if (id(slot[0]), slot[1]) not in named]
        if left:
            for (table, key, _), moved in zip(left, lane.follow([own for _, _, own in left])):
                table[key] = moved
        if filled := [entry for entry in self._buffers if entry[3] is not None]:
            adopted = lane.adopt(
                [entry[3] for entry in filled],
                [id(entry[3]) in self._shared for entry in filled],
                [entry[1]["training"] for entry in filled],
            )
            for (_, state, key, _), private in zip(filled, adopted):
                state["_buffers"][key] = private
        self._adopted = [state["_buffers"][key] for _, state, key, _ in self._buffers]

    def settle(self) -> bool:
        """Pass on the tensors that the call assigned, and say whether none had to be dropped."""
        lane, whole = self._lane, True
        if sum(map(len, self._shell.tables)) != self._size:
            self._refuse_new_parameters()
        if lane is None:
            self._update_buffers()
        elif self._buffers:
            whole = self._rebind_buffers()
        slots = self._shell.slots
        now = [(slot := slots[name])[0].get(slot[1]) for name in self._given]
        if not all(map(is_, now, self._placed)):
            changes = zip(list(self._given), now, self._placed)
            self._write_back({name: new for name, new, old in changes if new is not old})
        return whole

    def _write_back(self, assigned: dict[str, Any]) -> None:
        given, lane = self._given, self._lane
        if lane is not None:
            # All lanes may have this same dict. It must end with the buffers that get their mean.
            tables = {id(state["_buffers"]) for _, state in self._shell.buffered}
            buffers = {n: given[n] for n in assigned if id(self._shell.slots[n][0]) in tables}
            lane.take_turns()
            lane.on_return.insert(0, lambda: given.update(buffers))
        given.update(assigned)

    def _refuse_new_parameters(self) -> None:
        for name, _ in self._shell.root.named_parameters():
            if name not in self._shell.slots and not name.startswith(tuple(self._shell.scripted)):
                raise RuntimeError(
                    f"functional_call: the Module made the parameter {name} as it ran, and each "
                    "call would draw its own. Call the Module once directly first."
                )

    def _update_buffers(self) -> None:
        for module, state, key, old in self._buffers:
            new = state["_buffers"].get(key)
            if new is not old and (old is None or id(old) in self._shared):
                module._buffers[key] = new

    def _rebind_buffers(self) -> bool:
        whole = True
        for (module, state, key, _), old in zip(self._buffers, self._adopted):
            if (new := state["_buffers"].get(key)) is old:
                continue
            if _layout(new) == _layout(old):
                self._lane.rebind(old, new)
            elif key in state["_non_persistent_buffers_set"]:
                whole = False
            else:
                raise RuntimeError(
                    f"functional_call: {type(module).__name__} changed its buffer {key!r} from "
                    f"{_layout(old)} to {_layout(new)}, so the lanes' values cannot be merged. If "
                    "it is a cache, register it with persistent=False."
                )
        return whole


def _check(tensors: dict[str, Any]) -> None:
    for name, value in tensors.items():
        if not isinstance(value, Tensor) and value is not None:
            raise TypeError(f"{name}: {value} is not an instance of torch.Tensor")
        if type(value) in _LAZY:
            raise ValueError(
                f"functional_call: {name} is not initialised, and each lane would draw its own. "
                "Run the lazy Module once on one device, then take its parameters."
            )


def _layout(tensor: Tensor | None) -> tuple[tuple[int, ...], torch.dtype] | None:
    return None if tensor is None else (tuple(tensor.shape), tensor.dtype)
