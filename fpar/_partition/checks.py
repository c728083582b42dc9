"""Check that what the lanes gave at one leaf can be joined, and say why not."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._torch import transforms
from fpar._trees.leaves import is_array, is_sequence
from fpar._trees.reductions import agree
from fpar._trees.structure import Structure

_REMEDIES = {
    "dim": 'Put them in lists and use "items", or combine numbers with "stack" or fpar.reduce.',
    "op": "Only tensors, arrays and numbers are reduced; the rest must be equal.",
}


class Site(NamedTuple):
    """A leaf and the option that rules it. As text, the start of an error message.

    Attributes:
        axis: The name of the mesh's axis along which the lanes are joined, if they are on a mesh.
    """

    structure: Structure
    position: int
    option: str
    axis: str | None

    def __str__(self) -> str:
        return f"{self.structure.caller}: {self.structure.path(self.position)}"


def lane_name(lane: int, axis: str | None) -> str:
    return f"lane {lane}" if axis is None else f"lane {lane} along the axis {axis!r}"


def check_lists(values: Sequence[Any], site: Site) -> None:
    if not (all(map(is_sequence, values)) or all(value is None for value in values)):
        odd = next(value for value in values if not is_sequence(value))
        raise TypeError(
            f'{site} is {_describe(odd)}, but "items" joins lists or tuples. Give it another '
            f"rule in {site.option}."
        )


def check_kinds(values: Sequence[Any], site: Site, layouts: bool = True) -> None:
    first = _kind(values[0], layouts)
    for lane in range(1, len(values)):
        if _kind(values[lane], layouts) != first:
            raise ValueError(
                f"{site} is {_describe(values[0])} in lane 0, but {_describe(values[lane])} in "
                f"{lane_name(lane, site.axis)}. Every lane must give the same kind."
            )


def check_dim(value: Any, dim: int, new_dim: bool, stack_scalars: bool, site: Site) -> None:
    rank = value.ndim + new_dim
    if rank == 0 and not stack_scalars:
        raise ValueError(
            f"{site} is a 0-d tensor, which has no rows to concatenate. Say in {site.option} what "
            'it is: a "mean" or a "sum" over rows, or "stack" for one entry from each lane.'
        )
    if rank and not -rank <= dim < rank:
        raise ValueError(
            f"{site} has shape {tuple(value.shape)}, but {site.option} is {dim} for it. Name its "
            "batch dimension."
        )


def check_shapes(values: Sequence[Any], free: int | None, paddable: bool, site: Site) -> None:
    """Raise unless the shapes are equal, apart from dimension `free`."""
    shapes = [list(value.shape) for value in values]
    for lane, shape in enumerate(shapes):
        if free is not None:
            shape[free] = 0
        if shape != shapes[0]:
            remedy = "Pass pad= to pad them to the longest." if paddable else "They must match."
            if site.axis is not None and not paddable:
                remedy += f" {_mesh_remedy(site)}"
            if free is not None:
                remedy += f" If the rows are along another dimension, name it in {site.option}."
            raise ValueError(
                f"{site} has shape {tuple(values[0].shape)} in lane 0, but "
                f"{tuple(values[lane].shape)} in {lane_name(lane, site.axis)}. {remedy}"
            )


def the_same(values: Sequence[Any], site: Site) -> Any:
    """The one value that all lanes gave. On a mesh, tensors may differ by rounding."""
    first = values[0]
    for lane, value in enumerate(values[1:], 1):
        if not _equal(first, value, exactly=site.axis is None):
            shown = f"is {first!r:.60} in lane 0, but {value!r:.60} in"
            if isinstance(value, Tensor) or is_array(value):
                shown = "differs between lane 0 and"
            remedy = _REMEDIES.get(site.option) or (
                f'Say in {site.option} how to combine them: "sum", "mean", "max", "min" or '
                '"stack" for numbers, or "items" for lists.'
            )
            remedy = remedy if site.axis is None else _mesh_remedy(site)
            raise ValueError(f"{site} {shown} {lane_name(lane, site.axis)}. {remedy}")
    return first


def _mesh_remedy(site: Site) -> str:
    return (
        f'Say in {site.option} how to join them, such as with Dims({site.axis}="sum") or a '
        f"dimension, or make them agree with a collective such as psum(x, {site.axis!r})."
    )


def _kind(value: Any, layouts: bool) -> Any:
    if isinstance(value, Tensor):
        rank = None if value.is_nested else value.ndim  # One with no rows does not know its rank.
        return value.dtype, rank, layouts and value.layout
    if is_array(value):  # Strings come in many widths.
        return value.dtype.kind if value.dtype.kind in "SU" else value.dtype, value.ndim
    return type(value)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor) and value.is_nested:
        return f"a nested tensor of {value.dtype}"
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return f"{value.dtype} of shape {tuple(value.shape)} and layout {value.layout}"
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    if is_array(value):
        return f"a NumPy array of {value.dtype} and shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"


def _equal(a: Any, b: Any, exactly: bool) -> bool:
    """Equality under which NaN equals itself."""
    if a is b:
        return True
    if isinstance(a, Tensor):
        if a.layout != torch.strided:
            a, b = a.to_dense(), b.to_dense()
        same = transforms.unwrapped(agree(a, b, exactly))
        with transforms.untransformed():
            return bool(same.all())
    if is_array(a):
        return sys.modules["numpy"].array_equal(a, b, equal_nan=a.dtype.kind in "fcmM")
    return bool(a == b or (a != a and b != b))
