"""Shards as text and as HTML: the tree, each leaf's dtype and shape, and who holds how much."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fpar._display import style
from fpar._display.survey import MAX_ROWS, Leaf, Path, Survey, survey

_TEXT_ROWS = 12
_LANES_LISTED = 8  # More than these are shown as ranges.
_LEVELS = 6  # Deeper levels share a row.
_COLOURS = "#4c8edb", "#eb9b34", "#47ab76", "#d9649b", "#9178dd", "#3bb3c3", "#b5ad3c", "#de6b55"


def as_text(values: Mapping[int, Any], devices: Sequence[torch.device]) -> str:
    lanes = survey(values, devices)
    paths, where = _paths(lanes)[:_TEXT_ROWS], _where(lanes, devices)
    if paths == [()]:
        return f"Shards({' '.join(filter(None, _summary(lanes, ())))}, on {where})"
    rows = [(style.clip(_joined(path), 60) or "·", *_summary(lanes, path)) for path in paths]
    lines = [f"Shards of {_roots(paths)} on {where}, {_total(lanes)}", *style.columns(rows)]
    if omitted := _omitted(lanes, paths):
        lines.append(f"  {omitted}")
    return "\n".join(lines)


def as_html(values: Mapping[int, Any], devices: Sequence[torch.device]) -> str:
    lanes = survey(values, devices)
    paths = _paths(lanes)[:MAX_ROWS]
    groups = _groups(list(lanes))
    sizes = [sum(lanes[lane].size for lane in group) for group in groups]
    labels = [f"{_name(group, devices)}: {style.memory(n)}" for group, n in zip(groups, sizes)]
    total = sum(sizes)
    roots = "" if paths == [()] else f"of {_roots(paths)} "
    columns = ["", "", "", "text-align:right", "width:25%;min-width:70px;padding-right:0"]
    blocks = [
        "<b>Shards</b> " + style.faint(f"{roots}on {_where(lanes, devices)}, {_total(lanes)}"),
        style.bar(zip([n / total for n in sizes], _COLOURS, labels), 12) if total else "",
        style.legend(zip(_COLOURS, labels)) if total else "",
        style.table(_tree_rows(lanes, paths, groups), columns),
        style.faint(_omitted(lanes, paths)),
    ]
    return style.card(blocks, 720)


def _tree_rows(lanes: dict[int, Survey], paths: list[Path], groups: list[list[int]]) -> list[Any]:
    """A row for each leaf, under a heading for each container that has several."""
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
        text, remarks = _summary(lanes, path)
        parts = [(n / largest, colour, "") for n, colour in zip(sizes[path], _COLOURS)]
        total = sum(sizes[path])
        weight = [style.faint(style.memory(total)), style.bar(parts, 7)] if total else ["", ""]
        rows.append([name if path else "", style.code(text), style.faint(remarks), *weight])
    return rows


def _paths(lanes: dict[int, Survey]) -> list[Path]:
    return list(dict.fromkeys(path for lane in lanes.values() for path in lane.rows))


def _joined(path: Path) -> str:
    return "".join(step.label for step in path)


def _summary(lanes: dict[int, Survey], path: Path) -> tuple[str, str]:
    """One leaf in all lanes, such as `float32[3|2|2, 5]`, and remarks on it."""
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


def _extents(sizes: Sequence[Any]) -> str:
    texts = list(map(str, sizes))
    if len(set(texts)) == 1:
        return texts[0]
    if len(sizes) > _LANES_LISTED and all(type(size) is int for size in sizes):
        return f"{min(sizes)}..{max(sizes)}"
    return "|".join(texts)


def _roots(paths: list[Path]) -> str:
    return style.clip(" or ".join(dict.fromkeys(path[0].container for path in paths if path)), 60)


def _where(lanes: dict[int, Survey], devices: Sequence[torch.device]) -> str:
    names = [f"{n:,} × {d}" if n > 1 else str(d) for d, n in Counter(devices).items()]
    where = ", ".join(names) if len(names) <= 4 else f"{names[0]} … {names[-1]}"
    if len(lanes) < len(devices):
        return f"{where} (this process has {_span(list(lanes))})"
    return where if len(names) <= 4 else f"{len(devices):,} lanes ({where})"


def _total(lanes: dict[int, Survey]) -> str:
    size = style.memory(sum(lane.size for lane in lanes.values()))
    return size if all(lane.complete for lane in lanes.values()) else f"at least {size}"


def _omitted(lanes: dict[int, Survey], shown: list[Path]) -> str:
    more = max([len(_paths(lanes)), *(lane.leaves for lane in lanes.values())]) - len(shown)
    exact = all(lane.complete for lane in lanes.values())
    leaves = style.count(more, "more leaf", "more leaves")
    return f"… and {'' if exact else 'at least '}{leaves}" if more else ""


def _groups(lanes: list[int]) -> list[list[int]]:
    """The lanes that share each colour."""
    width = -(-len(lanes) // len(_COLOURS)) or 1
    return [lanes[start : start + width] for start in range(0, len(lanes), width)]


def _name(group: list[int], devices: Sequence[torch.device]) -> str:
    ends = dict.fromkeys(str(devices[lane]) for lane in group)
    first, last = next(iter(ends)), next(reversed(ends))
    return f"{_span(group)} ({first if first == last else f'{first} … {last}'})"


def _span(lanes: list[int]) -> str:
    if len(lanes) > 1:
        return f"lanes {lanes[0]}–{lanes[-1]}"
    return f"lane {lanes[0]}" if lanes else "no lane"
