"""Put the given tensors into a replica, and keep the lane's writes out of shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from operator import getitem
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.nn.utils import stateless
from torch.nn.utils._named_member_accessor import NamedMemberAccessor

from fpar._torch.modules.labels import Label, Location, Table
from fpar._torch.modules.protocols import ModuleState, WeightAliases
from fpar._torch.modules.replica import Replica, Slot
from fpar._torch.transforms import is_differentiated

_LAZY = frozenset({UninitializedParameter, UninitializedBuffer})
_ORDINARY = frozenset({Tensor, nn.Parameter})


class Weights:
    """The parameters and buffers of one call of a Module.

    Attributes:
        replica: The replica that holds them.
        given: The tensors that were passed to the call, by name.
        state: The lane's Module state, or None outside lanes.
        aliases: What protects the tensors other than buffers, or None if the call cannot write any.
        own: The ids of the Module's own tensors that the call uses, since none was given for them.
        buffers: Each buffer's label and table, with its value when the replica starts to run.
        placed: The value in each of the replica's slots when the replica starts to run.
        size: How many entries the replica's tables have then.
    """

    own: frozenset[int] = frozenset()
    buffers: Sequence[tuple[Label, Table, Tensor | None]] = ()

    def __init__(
        self,
        replica: Replica,
        given: dict[str, Any],
        state: ModuleState | None,
        aliases: WeightAliases | None,
    ) -> None:
        self.replica, self.given, self.state, self.aliases = replica, given, state, aliases

    def place(self, tie_weights: bool, strict: bool) -> None:
        """Fill the replica as `functional_call` would fill the Module, and raise as it would."""
        replica, given = self.replica, self.given
        slots = replica.slots
        if not _ORDINARY.issuperset(map(type, given.values())):
            _check(given)
        tied: dict[int, Tensor | None] = {}  # What was given, by the id of the Module's tensor.
        without_slot = []
        for name, value in given.items():
            if slot := slots.get(name):
                table, key, own = slot
                table[key] = value
                if tie_weights and tied.setdefault(id(own), value) is not value:
                    stateless._untie_named_tensors_map(replica.original, given)  # This raises.
            else:
                without_slot.append(name)
        missing = self._fill_tied(tied) if len(given) - len(without_slot) < len(slots) else {}
        if strict and (without_slot or missing):
            spare = Replica(replica.original, in_lane=False).root
            with stateless._reparametrize_module(spare, dict(given), tie_weights, strict):
                pass  # Entering the context raises.
        if missing:
            if not _LAZY.isdisjoint(map(type, missing.values())):
                _check(missing)
            self.own = frozenset(map(id, missing.values()))
        for name in without_slot:
            slots[name] = self._place_by_path(name)
        if replica.buffered or missing or self.aliases is not None:
            self._isolate()
        self.placed = self.values()
        self.size = sum(map(len, replica.tables))

    def values(self) -> list[Any]:
        """Return what each of the replica's slots holds now."""
        return [table.get(key) for table, key, _ in self.replica.slots.values()]

    def _fill_tied(self, tied: dict[int, Tensor | None]) -> dict[str, Tensor | None]:
        """Fill the slots that are tied to a given one, and return the tensors that were left."""
        given, missing = self.given, {}
        for name, (table, key, own) in self.replica.slots.items():
            if name not in given:
                if id(own) in tied:
                    table[key] = tied[id(own)]
                elif table[key] is own:
                    missing[name] = own
        return missing

    def _place_by_path(self, name: str) -> Slot:
        """Set a plain attribute, a parameter that is None, or a name that the Module lacks."""
        if name.startswith(tuple(self.replica.scripted)):
            raise RuntimeError(
                f"functional_call: {name} is in a ScriptModule, whose tensors cannot be "
                "replaced for one call alone. Use the eager Module or torch.compile."
            )
        path, _, key = name.rpartition(".")
        accessor = NamedMemberAccessor(self.replica.root)
        owner = accessor.get_submodule(path)
        if isinstance(getattr(type(owner), key, None), property):
            raise ValueError(
                f"functional_call: {name} is a property, and setting it would change the tensors "
                "that all lanes share. Pass those, by their names in named_parameters()."
            )
        accessor.swap_tensor(name, self.given[name], allow_missing=True)
        table = next((t for t in (owner._parameters, owner._buffers) if key in t), vars(owner))
        self.replica.weight_attributes.add((id(table), key))
        return table, key, None

    def _isolate(self) -> None:
        """In a lane, replace the buffers with copies, and all other tensors with aliases."""
        buffers = [
            (Label("buffer", module, prefix, key), table)
            for module, prefix, table in self.replica.buffered
            for key in table
        ]
        if (state := self.state) is not None:
            differentiated = self._copy_buffers(state, buffers)
            own, passed = self._weights_by_owner(differentiated)
            if self.aliases is not None:
                self._make_aliases(self.aliases, own, passed)
            elif own:
                _store(own, state.to_device(_load(own)))
        self.buffers = [(label, table, table[label.key]) for label, table in buffers]

    def _copy_buffers(
        self, state: ModuleState, buffers: list[tuple[Label, Table]]
    ) -> list[Location]:
        """Replace the buffers with the lane's copies.

        A buffer that is being differentiated is not copied, and is treated as a weight instead.
        Returns the locations of those.
        """
        copied, differentiated = [], []
        for label, table in buffers:
            if (tensor := table[label.key]) is None:
                continue
            if is_differentiated(tensor):
                differentiated.append((table, label.key))
            else:
                copied.append((tensor, label, (table, label.key), id(tensor) in self.own))
        if copied:
            tensors, labels, locations, shared = zip(*copied)
            copies = state.copy_buffers(tensors, labels, shared)
            _store(locations, copies)
            if self.aliases is not None:
                self.aliases.note_copies(tensors, copies)
        return differentiated

    def _weights_by_owner(self, buffers: list[Location]) -> tuple[list[Location], list[Location]]:
        """Return the locations of the Module's own weights, and those of the weights passed to it.

        Of the buffers, only `buffers` count as weights.
        """
        buffer_tables = {id(table) for _, _, table in self.replica.buffered}
        slots = self.replica.slots.values()
        weights = [
            (t, k) for t, k, _ in slots if t.get(k) is not None and id(t) not in buffer_tables
        ]
        weights += buffers
        if not self.own:
            return [], weights
        own: list[Location] = []
        passed: list[Location] = []
        for location, key in zip(weights, map(id, _load(weights))):
            (own if key in self.own else passed).append(location)
        return own, passed

    def _make_aliases(
        self, aliases: WeightAliases, own: list[Location], passed: list[Location]
    ) -> None:
        replica = self.replica
        attributes = replica.tensor_attributes
        if attributes:  # Those that were given to the call are among the weights already.
            given = {(id(table), key) for table, key, _ in replica.slots.values()}
            attributes = [
                (table, key) for table, key in attributes if (id(table), key) not in given
            ]
        for locations in own, passed, attributes:
            if locations:
                made = aliases.make(
                    _load(locations),
                    locations,
                    replica.label,
                    owned_by_module=locations is not passed,
                    move=locations is not passed,
                    notes_reads=locations is attributes,
                )
                _store(locations, made)


def _load(locations: Sequence[Location]) -> list[Tensor]:
    return list(starmap(getitem, locations))


def _store(locations: Sequence[Location], tensors: Sequence[Tensor]) -> None:
    for (table, key), tensor in zip(locations, tensors):
        table[key] = tensor


def _check(tensors: dict[str, Any]) -> None:
    for name, value in tensors.items():
        if not isinstance(value, Tensor) and value is not None:
            raise TypeError(f"{name}: {value} is not an instance of torch.Tensor")
        if type(value) in _LAZY:
            raise ValueError(
                f"functional_call: {name} is not initialised, and each lane would draw its own. "
                "Run the lazy Module once on one device, then take its parameters."
            )
