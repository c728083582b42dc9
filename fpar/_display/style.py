"""Formatting of units, and the few HTML elements from which every display is built.

Styles are inline, because notebook viewers drop style sheets. Text keeps the page's colour and
backgrounds are translucent, so that the result suits both light and dark themes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

COLOURS = "#4c8edb", "#eb9b34", "#47ab76", "#d9649b", "#9178dd", "#3bb3c3", "#b5ad3c", "#de6b55"
TRACK = "rgba(128,128,128,0.16)"
_PLAIN = "background:none;border:none;color:inherit;font-size:inherit"


def count(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun, such as "1 call" or "1,200 calls"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def memory(size: float) -> str:
    return _scaled(size, ["B", "kB", "MB", "GB", "TB"])


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ["µs", "ms", "s"])


def _scaled(value: float, units: list[str]) -> str:
    """Format a value in the unit that suits it. Each unit is 1,000 times the one before."""
    while value >= 999.5 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:.3g} {units[0]}" if 1 <= value < 999.5 else f"{value:,.0f} {units[0]}"


def clip(text: str, width: int) -> str:
    """Shorten text to `width` by removing its middle, since names differ most at their ends."""
    if len(text) <= width:
        return text
    return text[: width // 2] + "…" + text[-((width - 1) // 2) :]


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the rows as indented lines of text, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def code(text: str) -> str:
    return f'<code style="{_PLAIN};padding:0;white-space:pre">{escape(text)}</code>'


def faint(text: str) -> str:
    return f'<span style="opacity:0.7">{escape(text)}</span>' if text else ""


def bar(parts: Iterable[tuple[float, str, str]], height: int) -> str:
    """Return a stacked bar. Each part is a fraction of the width, a colour and a tooltip."""
    pieces = "".join(
        f'<div title="{escape(title)}" style="width:{part:.3%};background:{colour}"></div>'
        for part, colour, title in parts
        if part > 0
    )
    box = f"display:flex;height:{height}px;border-radius:3px;overflow:hidden;background:{TRACK}"
    return f'<div style="{box}">{pieces}</div>'


def legend(entries: Iterable[tuple[str, str]]) -> str:
    """Return a legend. Each entry is a colour and a label."""
    square = "display:inline-block;width:9px;height:9px;border-radius:2px"
    items = " ".join(
        f'<span style="white-space:nowrap;margin-right:12px">'
        f'<span style="{square};background:{colour}"></span> {escape(label)}</span>'
        for colour, label in entries
    )
    return f"<div>{items}</div>"


def table(rows: Iterable[Sequence[str]], styles: Sequence[str]) -> str:
    """Return a table. The cells are HTML, and `styles` has extra CSS for each column."""
    cell = "border:none;padding:1px 10px 1px 0;text-align:left;white-space:nowrap"
    body = "".join(
        '<tr style="background:none;border:none">'
        + "".join(f'<td style="{cell};{style}">{html}</td>' for html, style in zip(row, styles))
        + "</tr>"
        for row in rows
    )
    layout = "width:100%;margin:0;table-layout:auto;border-collapse:collapse"
    return f'<div style="overflow-x:auto"><table style="{_PLAIN};{layout}">{body}</table></div>'


def panel(blocks: Iterable[str], width: int) -> str:
    """Return a framed box that stacks the non-empty blocks of HTML."""
    frame = "border:1px solid rgba(128,128,128,0.35);border-radius:6px;padding:6px 12px"
    inside = "".join(f'<div style="margin:4px 0">{block}</div>' for block in blocks if block)
    look = f"{frame};max-width:{width}px;font:13px/1.5 sans-serif"
    # The classes keep MathJax from reading the user's dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{look}">{inside}</div>'
