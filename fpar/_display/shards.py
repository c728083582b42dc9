"""Display `Shards` as text and as HTML: each leaf's dtype and shape, and each lane's memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from fpar._devices.grid import Grid
from fpar._display import mesh, style
from fpar._display.summary import MAX_ROWS, Leaf, Path, TreeSummary, summarize
from fpar._layout import Layout

_TEXT_ROWS = 12
_LANES_LISTED = 8  # With more lanes than this, differing lengths are shown as a range.
_LEVELS = 6  # Containers that are nested more deeply than this get no heading row.


def as_text(
    values: Mapping[int, object], devices: Sequence[torch.device], grid: Grid, layout: Layout | None
) -> str:
    """Return the repr of `Shards` that hold `values`, which are keyed by lane."""
    lanes = summarize(values, devices)
    paths, where = _paths(lanes)[:_TEXT_ROWS], _where(lanes, devices, grid)
    blocks = mesh.blocks_as_text(values, grid, layout)
    if paths == [()]:
        line = f"Shards({' '.join(filter(None, _describe_leaf(lanes, ())))}, on {where})"
        return "\n".join([line, *blocks])
    rows = [(style.clip(_joined(path), 60) or "·", *_describe_leaf(lanes, path)) for path in paths]
    lines = [f"Shards of {_roots(paths)} on {where}, {_total(lanes)}", *style.columns(rows)]
    if omitted := _omitted(lanes, paths):
        lines.append(f"  {omitted}")
    return "\n".join(lines + blocks)


def as_html(
    values: Mapping[int, object], devices: Sequence[torch.device], grid: Grid, layout: Layout | None
) -> str:
    """Return the notebook display of `Shards` that hold `values`, which are keyed by lane."""
    lanes = summarize(values, devices)
    paths = _paths(lanes)[:MAX_ROWS]
    groups = _colour_groups(list(lanes))
    sizes = [sum(lanes[lane].size for lane in group) for group in groups]
    labels = [
        f"{_group_name(group, devices)}: {style.memory(n)}" for group, n in zip(groups, sizes)
    ]
    total = sum(sizes)
    roots = "" if paths == [()] else f"of {_roots(paths)} "
    columns = ["", "", "", "text-align:right", "width:25%;min-width:70px;padding-right:0"]
    blocks = [
        "<b>Shards</b> "
        + style.faint(f"{roots}on {_where(lanes, devices, grid)}, {_total(lanes)}"),
        style.bar(zip([n / total for n in sizes], style.COLOURS, labels), 12) if total else "",
        style.legend(zip(style.COLOURS, labels)) if total else "",
        style.table(_tree_rows(lanes, paths, groups), columns),
        style.faint(_omitted(lanes, paths)),
        mesh.blocks_as_html(values, grid, layout),
    ]
    return style.panel(blocks, 720)


def _tree_rows(
    lanes: dict[int, TreeSummary], paths: list[Path], groups: list[list[int]]
) -> list[list[str]]:
    """Return a table row for each leaf, under a heading for each container that has several."""
    size = lambda lane, path: lanes[lane].rows.get(path, Leaf("")).size
    sizes = {path: [sum(size(lane, path) for lane in group) for group in groups] for path in paths}
    largest = max(map(sum, sizes.values()), default=0) or 1
    below = Counter(path[:end] for path in paths for end in range(1, min(len(path), _LEVELS)))
    rows, headed = [], set()
    for path in paths:
        forks = [end for end in range(1, len(path)) if below[path[:end]] > 1]
        for level, (start, end) in enumerate(zip([0, *forks], [*forks, len(path)])):
            name = style.code("  " * level + style.clip(_joined(path[start:end]), 48))
            if end < len(path) and path[:end] not in headed:
                headed.add(path[:end])
                rows.append([name, style.faint(style.clip(path[end].container, 40)), "", "", ""])
        text, remarks = _describe_leaf(lanes, path)
        parts = [(n / largest, colour, "") for n, colour in zip(sizes[path], style.COLOURS)]
        total = sum(sizes[path])
        weight = [style.faint(style.memory(total)), style.bar(parts, 7)] if total else ["", ""]
        rows.append([name if path else "", style.code(text), style.faint(remarks), *weight])
    return rows


def _paths(lanes: dict[int, TreeSummary]) -> list[Path]:
    """Return the paths of the leaves that any lane has, in order of first appearance."""
    return list(dict.fromkeys(path for lane in lanes.values() for path in lane.rows))


def _joined(path: Path) -> str:
    return "".join(step.label for step in path)


def _describe_leaf(lanes: dict[int, TreeSummary], path: Path) -> tuple[str, str]:
    """Return text for one leaf across all lanes, such as `float32[3|2|2, 5]`, and its remarks."""
    leaves = [lane.rows.get(path, Leaf("–")) for lane in lanes.values()]
    remarks = style.clip("; ".join(dict.fromkeys(x.remarks for x in leaves if x.remarks)), 44)
    shapes = [leaf.shape for leaf in leaves if leaf.shape is not None]
    kinds = {(leaf.text, len(leaf.shape or ())) for leaf in leaves}
    if len(shapes) == len(leaves) and len(kinds) == 1:
        text = f"{leaves[0].text}[{', '.join(map(_extents, zip(*shapes)))}]"
    else:
        texts = [x.text + ("" if x.shape is None else str(list(x.shape))) for x in leaves]
        text = texts[0] if len(set(texts)) == 1 else " | ".join(texts)
    return style.clip(text, 64), remarks


def _extents(sizes: Sequence[int | str]) -> str:
    """Format the lanes' lengths along one dimension, such as `5`, `3|2|2` or `2..3`."""
    texts = list(map(str, sizes))
    if len(set(texts)) == 1:
        return texts[0]
    if len(sizes) > _LANES_LISTED and all(type(size) is int for size in sizes):
        return f"{min(sizes)}..{max(sizes)}"
    return "|".join(texts)


def _roots(paths: list[Path]) -> str:
    """Return the name of the lanes' outermost container, or the names if they differ."""
    return style.clip(" or ".join(dict.fromkeys(path[0].container for path in paths if path)), 60)


def _where(lanes: dict[int, TreeSummary], devices: Sequence[torch.device], grid: Grid) -> str:
    """Describe the devices and any axes, such as `4 × cpu as data=2, model=2`."""
    where = _devices(lanes, devices)
    return f"{where} as {mesh.describe_shape(grid)}" if grid.is_mesh else where


def _devices(lanes: dict[int, TreeSummary], devices: Sequence[torch.device]) -> str:
    names = [f"{n:,} × {d}" if n > 1 else str(d) for d, n in Counter(devices).items()]
    where = ", ".join(names) if len(names) <= 4 else f"{names[0]} … {names[-1]}"
    if len(lanes) < len(devices):
        return f"{where} (this process has {_lane_range(list(lanes))})"
    return where if len(names) <= 4 else f"{len(devices):,} lanes ({where})"


def _total(lanes: dict[int, TreeSummary]) -> str:
    size = style.memory(sum(lane.size for lane in lanes.values()))
    return size if all(lane.complete for lane in lanes.values()) else f"at least {size}"


def _omitted(lanes: dict[int, TreeSummary], shown: list[Path]) -> str:
    """Return a note on how many leaves are not shown, or "" if all are."""
    more = max([len(_paths(lanes)), *(lane.leaves for lane in lanes.values())]) - len(shown)
    exact = all(lane.complete for lane in lanes.values())
    leaves = style.count(more, "more leaf", "more leaves")
    return f"… and {'' if exact else 'at least '}{leaves}" if more else ""


def _colour_groups(lanes: list[int]) -> list[list[int]]:
    """Divide the lanes into groups of neighbours, with at most one group for each colour."""
    width = -(-len(lanes) // len(style.COLOURS)) or 1
    return [lanes[start : start + width] for start in range(0, len(lanes), width)]


def _group_name(group: list[int], devices: Sequence[torch.device]) -> str:
    ends = dict.fromkeys(str(devices[lane]) for lane in group)
    first, last = next(iter(ends)), next(reversed(ends))
    return f"{_lane_range(group)} ({first if first == last else f'{first} … {last}'})"


def _lane_range(lanes: list[int]) -> str:
    if len(lanes) > 1:
        return f"lanes {lanes[0]}–{lanes[-1]}"
    return f"lane {lanes[0]}" if lanes else "no lane"
