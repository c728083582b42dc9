"""A trace as text and as HTML: what limits the step, and a row of bars for each lane."""

from __future__ import annotations

from collections import defaultdict
from html import escape
from itertools import groupby

from fpar._display import style
from fpar._display.accounts import CALLER, KEPT_COLLECTIVES, KEPT_LANES, Accounts, Bar

_COLOURS = {"computing": "#4c8edb", "moving": "#eb9b34", "waiting": "#d9649b"}
_MARKS = {"computing": "#", "moving": ">", "waiting": "-", "": " "}
_TEXT_WIDTH = 40
_MAX_BARS = 600  # Over all rows.
_SYNCHRONISED = (
    "The trace waited for the devices, so times include their work and nothing overlaps."
)


def as_text(accounts: Accounts, elapsed: float, synchronised: bool) -> str:
    limit, reason = accounts.verdict(elapsed)
    start, end = _window(accounts)
    key = " ".join(f"{_MARKS[activity]} {activity}" for activity in _COLOURS)
    table = [["", f" {key}", *_COLOURS]]
    for row, bars in _rows(accounts).items():
        marks = "".join(_MARKS[cell] for cell in _cells(bars, start, end, _TEXT_WIDTH))
        table.append([_name(accounts, row), f"|{marks}|", *_totals(accounts, row)])
    lines = [f"Trace {_extent(accounts, elapsed)}", f"Limited by {limit}: {reason}"]
    return "\n".join([*lines, *style.columns(table), _footnote(accounts, synchronised)])


def as_html(accounts: Accounts, elapsed: float, synchronised: bool) -> str:
    limit, reason = accounts.verdict(elapsed)
    start, end = _window(accounts)
    rows = _rows(accounts)
    key = style.legend((colour, activity) for activity, colour in _COLOURS.items())
    table = [["", key, *map(style.faint, _COLOURS)]]
    for row, bars in rows.items():
        if len(bars) > (most := _MAX_BARS // len(rows)):
            bars = _coarsened(bars, start, end, most)
        track = style.bar(_parts(bars, start, end), 16)
        table.append([escape(_name(accounts, row)), track, *_totals(accounts, row)])
    blocks = [
        "<b>Trace</b> " + style.faint(_extent(accounts, elapsed)),
        f"<b>Limited by {limit}:</b> {escape(reason)}",
        style.table(table, ["", "width:100%;min-width:260px", *["text-align:right"] * 3]),
        style.faint(_footnote(accounts, synchronised)),
    ]
    return style.card(blocks, 900)


def _window(accounts: Accounts) -> tuple[float, float]:
    start = accounts.pictures[0].start
    return start, max(accounts.pictures[-1].end, start + 1e-9)


def _rows(accounts: Accounts) -> dict[int, list[Bar]]:
    rows: dict[int, list[Bar]] = {row: [] for row in accounts.shown()}
    for picture in accounts.pictures:
        for row, bars in rows.items():
            bars += picture.rows.get(row, ())
    return rows


def _name(accounts: Accounts, row: int) -> str:
    return "caller" if row == CALLER else f"lane {row} ({accounts.devices[row]})"


def _totals(accounts: Accounts, row: int) -> list[str]:
    seconds = [accounts.seconds[row, activity] for activity in _COLOURS]
    return [style.duration(value) if value >= 5e-7 else "" for value in seconds]


def _extent(accounts: Accounts, elapsed: float) -> str:
    return f"of {style.count(accounts.calls, 'call')} in {style.duration(elapsed)}"


def _footnote(accounts: Accounts, synchronised: bool) -> str:
    start, end = _window(accounts)
    notes = [f"The timeline spans {style.duration(end - start)}."]
    if (shown := len(accounts.pictures)) < accounts.calls:
        notes.append(f"It shows the last {shown} calls; the totals are for all.")
    if (hidden := len(accounts.devices) - KEPT_LANES) > 0:
        notes.append(f"It leaves out {style.count(hidden, 'more lane')}.")
    if accounts.gaps:
        notes.append(f"It is blank after a call's first {KEPT_COLLECTIVES} collectives.")
    if accounts.remote:
        notes.append("Other processes' lanes are not shown.")
    return " ".join([*notes, _SYNCHRONISED] if synchronised else notes)


def _parts(bars: list[Bar], start: float, end: float) -> list[tuple[float, str, str]]:
    parts, reached = [], start
    for bar in bars:
        title = f"{bar.activity}, {style.duration(bar.end - bar.start)}"
        title += f": {bar.name}" if bar.name else ""
        parts.append(((bar.start - reached) / (end - start), "none", ""))
        parts.append(((bar.end - bar.start) / (end - start), _COLOURS[bar.activity], title))
        reached = bar.end
    return parts


def _cells(bars: list[Bar], start: float, end: float, count: int) -> list[str]:
    """An activity, or "", for each of `count` equal stretches of time.

    What a cell could not show is owed to later ones, so that many short bars keep their share.
    """
    cells: list[dict[str, float]] = [defaultdict(float, {"": 1.0}) for _ in range(count)]
    for bar in bars:
        left, right = ((t - start) / (end - start) * count for t in (bar.start, bar.end))
        for i in range(int(left), min(int(right) + 1, count)):
            covered = min(right, i + 1) - max(left, i)
            cells[i][bar.activity] += covered
            cells[i][""] -= covered
    owed: dict[str, float] = defaultdict(float)
    chosen = []
    for cell in cells:
        for activity, part in cell.items():
            owed[activity] += part
        chosen.append(max((a for a in cell if cell[a] > 1e-6), key=owed.__getitem__))
        owed[chosen[-1]] -= 1
    return chosen


def _coarsened(bars: list[Bar], start: float, end: float, count: int) -> list[Bar]:
    merged, reached = [], start
    for activity, cells in groupby(_cells(bars, start, end, count)):
        length = len(list(cells)) * (end - start) / count
        if activity:
            merged.append(Bar(activity, "", reached, reached + length))
        reached += length
    return merged
