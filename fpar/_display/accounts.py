"""Where the time of traced calls went, and what limits them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from statistics import fmean
from typing import NamedTuple

from fpar._display.style import duration

KEPT_CALLS = 12
KEPT_LANES = 16
KEPT_COLLECTIVES = 500  # For each lane and call. The time of later ones counts as waiting.
CALLER = -1  # The caller's row, above the lanes'.

# Calling a map and waking its lanes takes some hundreds of microseconds, whatever they then do.
_SMALL = 1e-3
_LOSS = 0.15  # The share of a call's time from which a loss is said to limit it.


class Bar(NamedTuple):
    activity: str  # "computing", "moving" or "waiting".
    name: str
    start: float
    end: float


@dataclasses.dataclass
class Run:
    """One lane's part in one call."""

    device: str
    woken: float
    start: float  # When its inputs had arrived.
    end: float = 0.0
    collectives: list[Bar] = dataclasses.field(default_factory=list)
    unlisted: float = 0.0  # Seconds in collectives beyond those.
    off_core: float = 0.0  # Seconds of a CPU lane's computing for which its thread was not running.

    def stretches(self) -> list[tuple[float, float]]:
        """When it computed: before, between and after its collectives."""
        starts = [self.start, *(bar.end for bar in self.collectives)]
        return list(zip(starts, [*(bar.start for bar in self.collectives), self.end]))


@dataclasses.dataclass
class CallRecord:
    """One call of a public function."""

    name: str
    start: float
    end: float = 0.0
    moves: list[Bar] = dataclasses.field(default_factory=list)
    runs: dict[int, Run] = dataclasses.field(default_factory=dict)
    remote: bool = False  # Other processes ran some of its lanes.


class Picture(NamedTuple):
    start: float
    end: float
    rows: dict[int, list[Bar]]


class Accounts:
    """Totals over all calls, and pictures of the last few."""

    def __init__(self) -> None:
        self.calls = self.maps = 0
        self.inside = 0.0  # Seconds in calls.
        self.devices: dict[int, str] = {}
        self.seconds: dict[tuple[int, str], float] = defaultdict(float)  # By row and activity.
        self.pictures: deque[Picture] = deque(maxlen=KEPT_CALLS)
        self.remote = self.gaps = False
        # The average lane's seconds. What they leave of `inside` is fpar's own overhead.
        self._computing = self._transfer = self._imbalance = self._off_core = 0.0

    def add(self, call: CallRecord) -> None:
        runs = {lane: run for lane, run in sorted(call.runs.items()) if run.end}
        rows = {CALLER: call.moves, **_lane_rows(call, runs)}
        self.calls += 1
        self.inside += call.end - call.start
        self.remote |= call.remote
        spent = {row: _by_activity(bars) for row, bars in rows.items()}
        for lane, run in runs.items():
            self.devices[lane] = run.device
            spent[lane]["computing"] -= run.unlisted
            spent[lane]["waiting"] += run.unlisted
        for row, own in spent.items():
            for activity, seconds in own.items():
                self.seconds[row, activity] += seconds
        if call.remote:  # A move there may be waiting for another process to reach it.
            self._imbalance += spent[CALLER]["moving"]
        else:
            self._transfer += spent[CALLER]["moving"]
        if runs:
            self.maps += 1
            self._computing += fmean(spent[lane]["computing"] for lane in runs)
            self._transfer += fmean(spent[lane]["moving"] for lane in runs)
            self._off_core += fmean(run.off_core for run in runs.values())
            if call.remote:
                self._imbalance += fmean(spent[lane]["waiting"] for lane in runs)
            else:
                self._imbalance += _imbalance(list(runs.values()))
        kept = {row: rows[row] for row in self.shown() if row in rows}
        for lane in kept.keys() & runs.keys():
            if runs[lane].unlisted:  # What it did when is not known.
                self.gaps = True
                kept[lane] = [b for b in kept[lane] if b.end <= runs[lane].collectives[-1].end]
        self.pictures.append(Picture(call.start, call.end, kept))

    def shown(self) -> list[int]:
        """The rows that pictures have."""
        return [CALLER, *sorted(self.devices)[:KEPT_LANES]]

    def verdict(self, elapsed: float) -> tuple[str, str]:
        """What limits the step, then the evidence and a remedy."""
        share = lambda seconds: seconds / max(self.inside, 1e-9)
        each = lambda seconds: seconds / max(self.maps, 1)
        overhead = self.inside - self._computing - self._transfer - self._imbalance
        worst = max(self._transfer, self._imbalance, overhead)
        losing = share(worst) >= _LOSS
        if self.maps and (
            each(max(self._computing, self._transfer / 2, self._imbalance / 2)) < _SMALL
            or (losing and worst == overhead > self._computing)
        ):
            return "work too small to split", (
                f"a lane computes for {duration(each(self._computing))} of a call that takes "
                f"{duration(each(self.inside))}. Use a larger batch, or fewer lanes."
            )
        if self.maps and elapsed > 2 * self.inside:
            return "work outside the lanes", (
                f"{1 - self.inside / elapsed:.0%} of the time passes between calls, as in loading "
                "data, the optimizer, or a backward() after the map."
            )
        if not self.maps or (losing and worst == self._transfer):
            return "transfer", (
                f"{share(self._transfer):.0%} of the calls' time goes on moving data. Keep it "
                "resident as Shards, prefetch it, or do more work for each move."
            )
        if losing and worst == self._imbalance:
            return self._blame(share(worst))
        evidence = f"the lanes compute for {share(self._computing):.0%} of the calls' time."
        if self._off_core > 0.3 * self._computing:
            evidence += (
                f" For {self._off_core / self._computing:.0%} of that they are off their cores: "
                "asleep, or queuing for a core or for Python's lock, as many small ops do."
            )
        return "computing", evidence

    def _blame(self, share: float) -> tuple[str, str]:
        if self.remote:
            return "imbalance or transfer", (
                f"{share:.0%} of the calls' time goes on messages between processes. If the "
                "others' traces show as much, it is the transfer; if not, this one waits for them."
            )
        busy = {lane: self.seconds[lane, "computing"] for lane in self.devices}
        slow, fast = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
        return "imbalance", (
            f"{share:.0%} of the calls' time goes on waiting for the slowest lane. Lane {slow} "
            f"computes for {duration(busy[slow])} and lane {fast} for {duration(busy[fast])}. "
            "Even out their work, as with sizes."
        )


def _lane_rows(call: CallRecord, runs: dict[int, Run]) -> dict[int, list[Bar]]:
    """A collective is waiting until the last lane has arrived, and moving from then on."""
    meetings = zip(*(run.collectives for run in runs.values()))
    arrivals = [] if call.remote else [max(bar.start for bar in bars) for bars in meetings]
    finish = max((run.end for run in runs.values()), default=0.0)
    if call.remote:  # The others have finished when the caller goes on.
        finish = min((bar.start for bar in call.moves if bar.start >= finish), default=call.end)
    rows = {}
    for lane, run in runs.items():
        bars = [Bar("moving", "inputs", run.woken, run.start)]
        bars += [Bar("computing", call.name, *stretch) for stretch in run.stretches()]
        for i, (_, name, start, end) in enumerate(run.collectives):
            met = min(arrivals[i], end) if i < len(arrivals) else end
            bars += [Bar("waiting", name, start, met), Bar("moving", name, met, end)]
        bars.append(Bar("waiting", "the other lanes", run.end, finish))
        rows[lane] = sorted((bar for bar in bars if bar.end > bar.start), key=lambda b: b.start)
    return rows


def _by_activity(bars: list[Bar]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for bar in bars:
        seconds[bar.activity] += bar.end - bar.start
    return seconds


def _imbalance(runs: list[Run]) -> float:
    """From the lengths of stretches, so that a lane that was woken late does not count as slow."""
    lengths = [[end - start for start, end in run.stretches()] for run in runs]
    for own, run in zip(lengths, runs):
        own[-1] -= run.unlisted
    return sum(max(stretch) - fmean(stretch) for stretch in zip(*lengths))
