"""Display a trace as text and as HTML: its bottleneck, and a row of bars for each lane."""

from __future__ import annotations

from collections import defaultdict
from html import escape
from itertools import groupby

from fpar._display import style
from fpar._display.trace_stats import CALLER, KEPT_COLLECTIVES, KEPT_LANES, Bar, TraceStats

_COLOURS = {"computing": "#4c8edb", "moving": "#eb9b34", "waiting": "#d9649b"}
_SYMBOLS = {"computing": "#", "moving": ">", "waiting": "-", "": " "}
_TEXT_WIDTH = 40
_MAX_BARS = 600  # The limit for all rows of the HTML together.
_SYNCHRONISED = (
    "The trace waited for the devices, so times include their work and nothing overlaps."
)


def as_text(stats: TraceStats, elapsed: float, synchronised: bool) -> str:
    """Return the trace as text. `synchronised` says whether it waited for accelerators."""
    limit, reason = stats.verdict(elapsed)
    start, end = _window(stats)
    key = " ".join(f"{_SYMBOLS[activity]} {activity}" for activity in _COLOURS)
    table = [["", f" {key}", *_COLOURS]]
    for row, bars in _rows(stats).items():
        symbols = "".join(_SYMBOLS[cell] for cell in _cells(bars, start, end, _TEXT_WIDTH))
        table.append([_name(stats, row), f"|{symbols}|", *_totals(stats, row)])
    lines = [f"Trace {_extent(stats, elapsed)}", f"Limited by {limit}: {reason}"]
    if excess := stats.describe_excess_lanes():
        lines.append(f"Too many lanes: {excess}")
    if compiled := stats.describe_compiled():
        lines.append(f"Compiled: {compiled}")
    if collectives := stats.describe_collectives():
        lines.append(f"Collectives, for the average lane: {collectives}")
    return "\n".join([*lines, *style.columns(table), _footnote(stats, synchronised)])


def as_html(stats: TraceStats, elapsed: float, synchronised: bool) -> str:
    """Return the trace as HTML. The arguments are as in `as_text`."""
    limit, reason = stats.verdict(elapsed)
    start, end = _window(stats)
    rows = _rows(stats)
    key = style.legend((colour, activity) for activity, colour in _COLOURS.items())
    table = [["", key, *map(style.faint, _COLOURS)]]
    for row, bars in rows.items():
        if len(bars) > (most := _MAX_BARS // len(rows)):
            bars = _coarsened(bars, start, end, most)
        track = style.bar(_parts(bars, start, end), 16)
        table.append([escape(_name(stats, row)), track, *_totals(stats, row)])
    blocks = [
        "<b>Trace</b> " + style.faint(_extent(stats, elapsed)),
        f"<b>Limited by {limit}:</b> {escape(reason)}",
    ]
    if excess := stats.describe_excess_lanes():
        blocks.append(f"<b>Too many lanes:</b> {escape(excess)}")
    if compiled := stats.describe_compiled():
        blocks.append(f"<b>Compiled:</b> {escape(compiled)}")
    if collectives := stats.describe_collectives():
        blocks.append(f"<b>Collectives, for the average lane:</b> {escape(collectives)}")
    blocks += [
        style.table(table, ["", "width:100%;min-width:260px", *["text-align:right"] * 3]),
        style.faint(_footnote(stats, synchronised)),
    ]
    return style.panel(blocks, 900)


def _window(stats: TraceStats) -> tuple[float, float]:
    """Return the start and the end of the time that the timeline covers."""
    start = stats.recent_calls[0].start
    return start, max(stats.recent_calls[-1].end, start + 1e-9)


def _rows(stats: TraceStats) -> dict[int, list[Bar]]:
    rows: dict[int, list[Bar]] = {row: [] for row in stats.shown_rows()}
    for call in stats.recent_calls:
        for row, bars in rows.items():
            bars += call.rows.get(row, ())
    return rows


def _name(stats: TraceStats, row: int) -> str:
    return "caller" if row == CALLER else f"lane {row} ({stats.devices[row]})"


def _totals(stats: TraceStats, row: int) -> list[str]:
    seconds = [stats.seconds[row, activity] for activity in _COLOURS]
    return [style.duration(value) if value >= 5e-7 else "" for value in seconds]


def _extent(stats: TraceStats, elapsed: float) -> str:
    return f"of {style.count(stats.calls, 'call')} in {style.duration(elapsed)}"


def _footnote(stats: TraceStats, synchronised: bool) -> str:
    start, end = _window(stats)
    notes = [f"The timeline spans {style.duration(end - start)}."]
    if (shown := len(stats.recent_calls)) < stats.calls:
        notes.append(f"It shows the last {shown} calls; the totals are for all.")
    if (hidden := len(stats.devices) - KEPT_LANES) > 0:
        notes.append(f"It leaves out {style.count(hidden, 'more lane')}.")
    if stats.gaps:
        notes.append(f"It is blank after a call's first {KEPT_COLLECTIVES} collectives.")
    if stats.remote:
        notes.append("Other processes' lanes are not shown.")
    return " ".join([*notes, _SYNCHRONISED] if synchronised else notes)


def _parts(bars: list[Bar], start: float, end: float) -> list[tuple[float, str, str]]:
    """Convert bars to the parts that `style.bar` takes, with transparent parts for the gaps."""
    parts, reached = [], start
    for bar in bars:
        title = f"{bar.activity}, {style.duration(bar.end - bar.start)}"
        title += f": {bar.name}" if bar.name else ""
        parts.append(((bar.start - reached) / (end - start), "none", ""))
        parts.append(((bar.end - bar.start) / (end - start), _COLOURS[bar.activity], title))
        reached = bar.end
    return parts


def _cells(bars: list[Bar], start: float, end: float, count: int) -> list[str]:
    """Divide the time into `count` equal cells, and choose an activity, or "", for each.

    This uses error diffusion. The time that a cell cannot show is carried over to later cells, so
    an activity with many short bars still gets its fair fraction of the cells.
    """
    cells: list[dict[str, float]] = [defaultdict(float, {"": 1.0}) for _ in range(count)]
    for bar in bars:
        left, right = ((t - start) / (end - start) * count for t in (bar.start, bar.end))
        for i in range(int(left), min(int(right) + 1, count)):
            covered = min(right, i + 1) - max(left, i)
            cells[i][bar.activity] += covered
            cells[i][""] -= covered
    deficit: dict[str, float] = defaultdict(float)
    chosen = []
    for cell in cells:
        for activity, part in cell.items():
            deficit[activity] += part
        chosen.append(max((a for a in cell if cell[a] > 1e-6), key=deficit.__getitem__))
        deficit[chosen[-1]] -= 1
    return chosen


def _coarsened(bars: list[Bar], start: float, end: float, count: int) -> list[Bar]:
    """Approximate the bars by at most `count` longer ones."""
    merged, reached = [], start
    for activity, cells in groupby(_cells(bars, start, end, count)):
        length = len(list(cells)) * (end - start) / count
        if activity:
            merged.append(Bar(activity, "", reached, reached + length))
        reached += length
    return merged
