"""Display a mesh as a grid of its lanes, and show which block of each leaf the lanes hold.

The last axis runs across the grid. Each row is one combination of the other axes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import NamedTuple

import torch

from fpar._devices.grid import Grid
from fpar._display import style
from fpar._layout import Layout, LeafLayout

_MAX_ROWS, _MAX_COLUMNS = 16, 8  # The lanes beyond these are left out.
_MAX_GRIDS, _MAX_NAMES = 8, 3  # How many layouts are drawn, and how many leaves each names.
_TEXT_GRIDS = 4


class _Cell(NamedTuple):
    text: str
    colour: int | None = None  # Cells with the same number hold the same block.


class _Figure(NamedTuple):
    title: str
    rows: list[list[_Cell]]


def describe_shape(grid: Grid) -> str:
    """Return the axes and their sizes, such as `data=2, model=3`."""
    return ", ".join(f"{_name(grid, axis)}={grid.sizes[axis]}" for axis in grid.axes)


def mesh_as_text(devices: Sequence[torch.device], grid: Grid) -> str:
    return "\n".join([f"Mesh({describe_shape(grid)})", *_as_text(_lanes(devices, grid))])


def mesh_as_html(devices: Sequence[torch.device], grid: Grid) -> str:
    title = "<b>Mesh</b> " + style.faint(describe_shape(grid))
    return style.panel([title, _as_html(_lanes(devices, grid))], 720)


def blocks_as_text(values: Mapping[int, object], grid: Grid, layout: Layout | None) -> list[str]:
    """Return lines that show the blocks of `Shards` on a mesh. Other `Shards` have none."""
    figures, omitted = _figures(values, grid, layout, _TEXT_GRIDS)
    lines = [line for title, rows in figures for line in (title, *_as_text(rows))]
    return [f"  {line}" for line in (*lines, omitted) if line]


def blocks_as_html(values: Mapping[int, object], grid: Grid, layout: Layout | None) -> str:
    figures, omitted = _figures(values, grid, layout, _MAX_GRIDS)
    parts = [
        f'<div style="margin-top:8px">{style.faint(title)}{_as_html(rows)}</div>'
        for title, rows in figures
    ]
    return "".join(parts) + style.faint(omitted)


def _lanes(devices: Sequence[torch.device], grid: Grid) -> list[list[_Cell]]:
    return _arrange(grid, lambda lane: _Cell(f"lane {lane}: {devices[lane]}", lane))


def _figures(
    values: Mapping[int, object], grid: Grid, layout: Layout | None, limit: int
) -> tuple[list[_Figure], str]:
    """Return a figure for each distinct layout of a leaf, and a note on any that are left out."""
    if not grid.is_mesh or layout is None:
        return [], ""
    alike: dict[LeafLayout, list[str]] = {}
    try:
        described = layout.describe(values)
    except ValueError:  # An entry has been given a cycle.
        return [], ""
    for path, leaf in layout.leaves.items():
        if leaf.is_items or described.get(path):
            alike.setdefault(leaf if leaf.axes else LeafLayout(()), []).append(path)
    figures = []
    for leaf, paths in list(alike.items())[:limit]:
        names = ", ".join(style.clip(path, 40) for path in paths[:_MAX_NAMES])
        names += f" and {len(paths) - _MAX_NAMES:,} more" if len(paths) > _MAX_NAMES else ""
        how = style.clip(repr(leaf.rule(grid)), 80) if leaf.axes else "whole in every lane"
        how += f", sharded over {grid.describe((leaf.storage.axis,))}" if leaf.storage else ""
        rows = _blocks(leaf, grid, layout.is_local) if leaf.axes else []
        figures.append(_Figure(f"{names}: {how}" if names else how, rows))
    more = len(alike) - len(figures)
    return figures, f"… and {style.count(more, 'more layout')}" if more else ""


def _blocks(leaf: LeafLayout, grid: Grid, is_local: bool) -> list[list[_Cell]]:
    """Return each lane's block as an index into the whole leaf, such as `[0:3, :]`."""
    cuts, blocks = leaf.cuts(), grid.positions(leaf.axes)

    def index(lane: int) -> str:
        starts = leaf.starts(lane, grid)
        lengths = dict[int | str, int](enumerate(leaf.shape_in(lane)))
        parts = []
        for dim, length in (lengths or {dim: x[lane] for dim, (_, x) in cuts.items()}).items():
            if dim not in starts:
                parts.append(":")
            elif is_local:  # The lengths of the other processes' blocks are not known.
                parts.append(f"part {grid.positions(cuts[dim][0])[lane]}")
            else:
                parts.append(f"{starts[dim]}:{starts[dim] + length}")
        return ", ".join(parts)

    return _arrange(grid, lambda lane: _Cell(f"lane {lane}: [{index(lane)}]", blocks[lane]))


def _arrange(grid: Grid, cell: Callable[[int], _Cell]) -> list[list[_Cell]]:
    """Return a row of headings, and then each row of lanes after a heading of its own."""
    *others, last = grid.axes
    slices, width = grid.slices((last,)), min(grid.sizes[last], _MAX_COLUMNS)
    end = [_Cell("…")] * (width < grid.sizes[last])
    rows = [[_Cell(""), *(_Cell(f"{_name(grid, last)}={i}") for i in range(width)), *end]]
    for lanes in slices[:_MAX_ROWS]:
        heading = ", ".join(f"{_name(grid, a)}={grid.coordinates(lanes[0])[a]}" for a in others)
        rows.append([_Cell(heading), *map(cell, lanes[:width]), *end])
    return rows + [[_Cell("…")] * len(rows[0])] * (len(slices) > _MAX_ROWS)


def _name(grid: Grid, axis: int) -> str:
    return style.clip(str(grid.names[axis]), 24)


def _as_text(rows: list[list[_Cell]]) -> list[str]:
    return style.columns([[cell.text for cell in row] for row in rows])


def _as_html(rows: list[list[_Cell]]) -> str:
    def html(cell: _Cell) -> str:
        if cell.colour is None:
            return style.faint(cell.text)
        colour = style.COLOURS[cell.colour % len(style.COLOURS)]
        look = f"background:{colour}44;border-radius:3px;padding:1px 6px;font-family:monospace"
        return f'<div style="{look}">{escape(cell.text)}</div>'

    if not rows:
        return ""
    columns = ["width:1%", *["padding-right:2px"] * (len(rows[0]) - 1)]
    return style.table([list(map(html, row)) for row in rows], columns)
