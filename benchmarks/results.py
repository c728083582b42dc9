"""Measurements on disk, and the ratios between them."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent

# One contender on one workload: what `race` gave, with the KEY fields, "run" and "machine".
Record = dict[str, Any]
KEY = ("section", "glibc", "workload", "contender")


@dataclass
class Spread:
    """A median and its quartiles. `paired` is false for a ratio between two separate runs."""

    low: float
    median: float
    high: float
    paired: bool = True

    @classmethod
    def of(cls, values: list[float], paired: bool = True) -> "Spread":
        if len(values) == 1:
            return cls(values[0], values[0], values[0], paired)
        low, median, high = statistics.quantiles(values, method="inclusive")
        return cls(low, median, high, paired)


class Results:
    def __init__(self, records: list[Record]) -> None:
        self.records = {tuple(record[field] for field in KEY): record for record in records}

    def timed(self, section: str, glibc: str, workload: str, contender: str) -> Record | None:
        record = self.records.get((section, glibc, workload, contender), {})
        return record if "seconds" in record else None

    def ratio(
        self, section: str, glibc: str, workload: str, top: str, bottom: str, of: str = "seconds"
    ) -> Spread | None:
        """`top` over `bottom`. Times are divided round by round, which cancels slow drift."""
        a, b = (self.timed(section, glibc, workload, name) for name in (top, bottom))
        if a is None or b is None:
            return None
        if of != "seconds":
            return Spread.of([a[of] / b[of]]) if b[of] else None
        return Spread.of([x / y for x, y in zip(a[of], b[of])], paired=a["run"] == b["run"])


def read(path: Path) -> list[Record]:
    return json.loads(path.read_text()) if path.exists() else []


def merge(path: Path, records: list[Record]) -> None:
    """Save `records` in place of older ones with the same key, and keep the rest."""
    merged = Results(read(path) + records).records.values()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(list(merged), indent=1))
    draft.replace(path)
