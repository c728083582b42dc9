"""`Shards`, the container with one value for each device."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch

from fpar._devices.discovery import CPU, MAX_LANES, Devices, JobDevices, parse_device
from fpar._display import shards as display
from fpar._layout import Layout
from fpar._mesh import Mesh, arrange, describe_devices, grid_of, grid_of_shape, local_lanes
from fpar._torch import pytree
from fpar._torch.callers import called_by_optimizer
from fpar._trees.structure import flatten

T = TypeVar("T")


class Shards(Sequence[T]):
    """An immutable sequence with one value for each device.

    >>> shards = fpar.Shards([torch.zeros(2), torch.ones(1)], ["cpu", "cpu"])
    >>> len(shards), shards[1], shards.devices[1]
    (2, tensor([1.]), device(type='cpu'))
    >>> shards
    Shards(float32[2|1], on 2 × cpu)

    You usually get `Shards` from `scatter`, `replicate`, `shard`, `prefetch` or `parallel_apply`,
    and turn them back into one value with `gather` or `reduce`. If you pass them to a function
    such as `data_parallel`, alone or inside a container, lane *i* gets entry *i* and no data is
    copied. Indexing and unpacking select lanes, not the fields of a batch. In a distributed job,
    each process can read only its own entry.

    Printing `Shards` shows shapes and sizes. A length such as `2|1` differs from lane to lane. No
    tensor's values are shown, so printing never waits for a device.

    `Shards` from `scatter`, `replicate`, `shard` and `prefetch` remember their *layout*: which
    leaves are pieces of one tensor, and which are replicas. `grad_and_value` needs the layout to
    compute the right gradients. `tree_map` keeps the layout of each leaf whose shape it does not
    change. `Shards` that you construct yourself have no layout, unless you pass `like`.

    `Shards` is a pytree node, so `tree_map` and the `torch.func` transforms reach its tensors. It
    can be pickled, and read with `torch.load`, whose `map_location` also changes its `devices`.

    Args:
        values: One tensor or pytree for each device. Each must already be on its device, because
            the constructor moves nothing. The pytrees may differ in structure.
        devices: A list of devices, which may repeat, or a `Mesh`.
        like: Other `Shards` whose layout to use. Each tensor in `values` must have the same path
            and shape as a tensor in `like`.
    """

    __module__ = "fpar"  # Pickles refer to the class as `fpar.Shards`, wherever it is defined.
    __slots__ = ("_devices", "_layout", "_values")
    _devices: Sequence[torch.device]
    _layout: Layout | None
    # The values by lane. In a multi-process job, this has only the lane that this process runs.
    _values: dict[int, T]

    def __init__(
        self, values: Iterable[T], devices: Devices, *, like: Shards[Any] | None = None
    ) -> None:
        if isinstance(values, (Mapping, str)) or not isinstance(values, Iterable):
            raise TypeError(f"Shards: values must be a list, not a {type(values).__name__}.")
        if isinstance(devices, str) or not isinstance(devices, Iterable):
            raise TypeError(f"Shards: devices must be a list of devices, not {devices!r:.60}.")
        self._devices = (
            devices if isinstance(devices, JobDevices | Mesh) else _parse_devices(devices)
        )
        # A job's Shards cannot be made into a list, because only this process's entry is readable.
        values = values if isinstance(values, Shards) else list(values)
        if len(values) != len(self._devices):
            raise ValueError(
                f"Shards: there are {len(values)} values for {len(self._devices)} devices. "
                "Pass one value for each device."
            )
        self._values = {lane: values[lane] for lane in local_lanes(self._devices)}
        self._layout = None if like is None else _inherit_layout(like, self)

    @property
    def devices(self) -> Sequence[torch.device]:
        """The device of each entry. For `Shards` on a mesh, this is the `Mesh`."""
        return self._devices

    def __len__(self) -> int:
        return len(self._devices)

    def __iter__(self) -> Iterator[T]:
        if called_by_optimizer() and not all(map(_is_optimizer_entry, self._values.values())):
            raise TypeError(
                "An optimizer takes tensors, but it was given Shards, whose entries are trees. "
                "Pass fpar.tree_leaves(shards)."
            )
        return map(self.__getitem__, range(len(self._devices)))

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Shards[T]: ...
    def __getitem__(self, index: int | slice) -> T | Shards[T]:
        if type(index) is int and index in self._values:
            return self._values[index]
        try:
            lanes = range(len(self._devices))[index]
        except TypeError:
            raise TypeError(
                f"Shards are indexed by lane, not by {index!r:.60}. For that field of lane 0, "
                "index by 0 first; for the whole, use fpar.gather."
            ) from None
        except IndexError:
            raise IndexError(f"Shards: there is no lane {index} among {len(self)}.") from None
        if isinstance(lanes, range):
            return Shards([self[i] for i in lanes], [self._devices[i] for i in lanes])
        if lanes not in self._values:
            raise RuntimeError(
                f"Shards: entry {lanes} belongs to another process; this one has "
                f"{list(self._values)}. Use fpar.gather to get all of them."
            )
        return self._values[lanes]

    if not TYPE_CHECKING:  # A type checker would accept every attribute.

        def __getattr__(self, name: str) -> Any:
            # This must read no attribute, because the slots may not have been set yet.
            message = f"'Shards' object has no attribute '{name}'"
            if name in ("items", "keys", "values"):
                message += (
                    f". Shards are indexed by lane, not by key. Use shards[0].{name}() for lane 0, "
                    f"fpar.gather(shards).{name}() for the whole, or fpar.tree_leaves(shards) for "
                    "an optimizer."
                )
            raise AttributeError(message)

    def __copy__(self) -> Shards[T]:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Shards[T]:
        return make_shards(copy.deepcopy(self._values, memo), self._devices, self._layout)

    def __reduce__(self) -> tuple[Any, ...]:
        # There are four stored formats, and every later release must be able to open all. Each
        # begins with a call of the constructor. In format 1, the state is a list with one of each
        # lane's own tensors. After loading, that tensor's device shows where `map_location` has
        # moved the lane. Format 2 stores the same list as "witnesses", and adds the layout.
        # Format 3 adds the shape of a mesh, and its layout may be None. Format 4 is format 2 or 3
        # with a layout from `fpar.shard`, which an earlier release would misread.
        values = list(self)
        state: object = list(map(_tensor_on, self._devices, values))
        layout = self._layout and self._layout.to_plain()
        if isinstance(self._devices, Mesh):
            state = {"format": 3, "witnesses": state, "layout": layout, "mesh": self._devices.shape}
        elif layout is not None:
            state = {"format": 2, "witnesses": state, "layout": layout}
        if isinstance(state, dict) and self._layout and self._layout.storage_axes:
            state["format"] = 4
        return Shards, (values, [str(device) for device in self._devices]), state

    def __setstate__(self, state: Any) -> None:
        witnesses, grid = state, grid_of(self._devices)
        if isinstance(state, dict):
            if state["format"] not in (2, 3, 4):
                raise ValueError(
                    f"Shards: these were stored in format {state['format']}, by a later release. "
                    "Upgrade fpar."
                )
            witnesses = state["witnesses"]
            if state["layout"] is not None:
                self._layout = Layout.from_plain(state["layout"])
            if "mesh" in state:
                grid = grid_of_shape(state["mesh"])
        devices = tuple(
            device if tensor is None else CPU if tensor.is_cpu else tensor.device
            for device, tensor in zip(self._devices, witnesses, strict=True)
        )
        self._devices = arrange(devices, grid)

    def __repr__(self) -> str:
        return display.as_text(self._values, self._devices, grid_of(self._devices), self._layout)

    def _repr_html_(self) -> str:
        return display.as_html(self._values, self._devices, grid_of(self._devices), self._layout)


def make_shards(
    values: dict[int, T], devices: Sequence[torch.device], layout: Layout | None = None
) -> Shards[T]:
    """Build `Shards` from this process's `values`, keyed by lane, without checking or copying."""
    shards: Shards[T] = object.__new__(Shards)
    shards._values = values
    shards._devices = devices
    shards._layout = layout
    return shards


def entries(shards: Shards[T]) -> dict[int, T]:
    """Return the values that this process holds, keyed by lane."""
    return shards._values


def layout_of(shards: Shards[Any]) -> Layout | None:
    """Return the layout that `scatter` or `replicate` recorded, or None."""
    return shards._layout


def _inherit_layout(like: object, shards: Shards[Any]) -> Layout | None:
    """Return the layout of `like`, after checking that it fits the tensors in `shards`."""
    if not isinstance(like, Shards):
        raise TypeError(f"Shards: like must be Shards, not a {type(like).__name__}.")
    if len(like) != len(shards):
        raise ValueError(
            f"Shards: like has {len(like)} entries, but there are {len(shards)} devices. To change "
            "their number, gather the values and scatter them again."
        )
    if (layout := like._layout) is None:
        return None
    if layout.is_divided and grid_of(like.devices) != grid_of(shards.devices):
        raise ValueError(
            f"Shards: like is split over {describe_devices(like.devices)}, but devices is "
            f"{describe_devices(shards.devices)}. Pass like.devices as the devices."
        )
    original = layout.describe(like._values)
    for path, leaf in layout.describe(shards._values).items():
        if leaf is None and original.get(path, True):
            raise ValueError(
                f"Shards: values[i]{path} does not have the shapes of a tensor at the same path in "
                "like, so it cannot take that layout. Pass like= Shards of the same form."
            )
    return layout


def _is_optimizer_entry(entry: object) -> bool:
    """Return whether the entry is a tensor, a (name, tensor) pair or a parameter group."""
    if isinstance(entry, tuple):
        return len(entry) == 2 and isinstance(entry[0], str)
    return isinstance(entry, torch.Tensor) or (isinstance(entry, dict) and "params" in entry)


def _tensor_on(device: torch.device, tree: Any) -> torch.Tensor | None:
    """Return the tree's first tensor on `device`, or None if it has none."""
    with contextlib.suppress(ValueError):  # `flatten` rejects cycles, but pickle accepts them.
        for leaf in flatten(tree, "Shards", "values")[0]:
            if isinstance(leaf, torch.Tensor) and leaf.device == device:
                return leaf
    return None


def _parse_devices(devices: Devices) -> tuple[torch.device, ...]:
    """Parse a user's devices. They need not exist, so that a checkpoint opens on any machine."""
    named = zip(range(MAX_LANES + 1), devices)
    parsed = tuple(_with_index(parse_device(d, "Shards", f"devices[{i}]")) for i, d in named)
    if not 1 <= len(parsed) <= MAX_LANES:
        raise ValueError(f"Shards: there must be from 1 to {MAX_LANES} devices.")
    return parsed


def _with_index(device: torch.device) -> torch.device:
    """Add the current device's index to a device such as "cuda", if this machine has that type."""
    if device is CPU or device.index is not None:
        return device
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None or kind.type != device.type:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


class _Context:
    """The pytree context of `Shards`.

    Equality ignores the layout, so `Shards` with different layouts have the same tree structure.
    """

    def __init__(self, devices: Sequence[torch.device], layout: Layout | None) -> None:
        self.devices, self.layout = devices, layout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Context) and self.devices == other.devices

    def __hash__(self) -> int:
        return hash(self.devices)

    def __repr__(self) -> str:
        return describe_devices(self.devices)


def _unflatten(values: Iterable[Any], context: _Context) -> Shards[Any]:
    return make_shards(
        dict(zip(local_lanes(context.devices), values)), context.devices, context.layout
    )


pytree.register(
    Shards,
    lambda shards: (list(entries(shards).values()), _Context(shards.devices, layout_of(shards))),
    _unflatten,
)
torch.serialization.add_safe_globals([Shards])
