"""Add up where the time of traced calls went, and work out what limits their speed."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from fpar._devices.cores import MAX_DEFAULT_LANES, usable_cores
from fpar._display.style import clip, duration

# These limits keep a trace's size bounded. They apply to the timeline, and not to the totals.
KEPT_CALLS = 12
KEPT_LANES = 16
KEPT_COLLECTIVES = 500  # This is for each lane and call. Time in later ones counts as waiting.
_KEPT_NAMES = 5  # The most compiled functions to name.
CALLER = -1  # The number of the caller's row in the timeline. A lane's row has the lane's number.

_KEPT_COLLECTIVE_NAMES = 8  # The summary names this many collectives.

# Calling a map and waking its lanes takes some hundreds of microseconds, whatever they then do.
# Work that is shorter than this is not worth splitting.
_MIN_USEFUL_SECONDS = 1e-3
_BOTTLENECK_FRACTION = 0.15  # A cost is the bottleneck only if it takes this much of the time.


class Bar(NamedTuple):
    """An interval of one activity in a row of the timeline."""

    activity: str  # "computing", "moving" or "waiting".
    name: str
    start: float
    end: float
    group: frozenset[int] = frozenset()  # For a collective among threads, the lanes that meet.


@dataclasses.dataclass
class LaneRecord:
    """One lane's part in one call. All times are in seconds.

    Attributes:
        woken: When the lane's thread started.
        start: When the lane's inputs had arrived on its device.
        end: When the lane finished, or 0 if it has not.
        collectives: The lane's first `KEPT_COLLECTIVES` collectives.
        unlisted: The time spent in any further collectives.
        off_core: The part of a CPU lane's computing time for which its thread was not running.
        compiled: The part of the computing time spent in compiled code, by that code's name.
        collective_seconds: The time spent in collectives, by their names.
    """

    device: str
    woken: float
    start: float
    end: float = 0.0
    collectives: list[Bar] = dataclasses.field(default_factory=list)
    unlisted: float = 0.0
    off_core: float = 0.0
    compiled: dict[str, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    collective_seconds: dict[str, float] = dataclasses.field(
        default_factory=lambda: defaultdict(float)
    )

    def compute_intervals(self) -> list[tuple[float, float]]:
        """Return the start and end of each interval before, between and after the collectives."""
        starts = [self.start, *(bar.end for bar in self.collectives)]
        return list(zip(starts, [*(bar.start for bar in self.collectives), self.end]))


@dataclasses.dataclass
class CallRecord:
    """One call of a public function."""

    name: str
    start: float
    end: float = 0.0
    moves: list[Bar] = dataclasses.field(default_factory=list)
    runs: dict[int, LaneRecord] = dataclasses.field(default_factory=dict)
    remote: bool = False  # Whether other processes ran some of the lanes.


class CallTimeline(NamedTuple):
    """The bars of one call, by row."""

    start: float
    end: float
    rows: dict[int, list[Bar]]


class TraceStats:
    """Totals over all the calls of a trace, and timelines of the last few.

    Attributes:
        calls: The number of calls.
        maps: The number of calls that ran lanes, and did not only move data.
        inside: The seconds spent in calls.
        devices: The name of each lane's device.
        seconds: The total time for each row and activity.
        remote: Whether other processes ran some of the lanes.
        gaps: Whether a timeline is cut short because a lane made too many collectives.
        compiled: The seconds that the average lane spent in compiled code, by that code's name.
        collectives: The same for collectives, whose names include their axes.
    """

    def __init__(self) -> None:
        self.calls = self.maps = 0
        self._most_cpu_lanes = 0  # In any one call.
        self.inside = 0.0
        self.devices: dict[int, str] = {}
        self.seconds: dict[tuple[int, str], float] = defaultdict(float)
        self.recent_calls: deque[CallTimeline] = deque(maxlen=KEPT_CALLS)
        self.remote = self.gaps = False
        self.compiled: dict[str, float] = defaultdict(float)
        self.collectives: dict[str, float] = defaultdict(float)
        # These are seconds for the average lane. The part of `inside` that is not computing,
        # transfer or imbalance is fpar's own overhead.
        self._computing = self._transfer = self._imbalance = self._off_core = 0.0

    def add(self, call: CallRecord) -> None:
        """Add a finished call to the totals and to the timeline."""
        runs = {lane: run for lane, run in sorted(call.runs.items()) if run.end}
        rows = {CALLER: call.moves, **_lane_rows(call, runs)}
        self.calls += 1
        self.inside += call.end - call.start
        self.remote |= call.remote
        cpu_lanes = sum(run.device == "cpu" for run in runs.values())
        self._most_cpu_lanes = max(self._most_cpu_lanes, cpu_lanes)
        spent = {row: _by_activity(bars) for row, bars in rows.items()}
        for lane, run in runs.items():
            self.devices[lane] = run.device
            spent[lane]["computing"] -= run.unlisted
            spent[lane]["waiting"] += run.unlisted
            for name, seconds in run.compiled.items():
                self.compiled[name] += seconds / len(runs)
            for name, seconds in run.collective_seconds.items():
                self.collectives[name] += seconds / len(runs)
        for row, own in spent.items():
            for activity, seconds in own.items():
                self.seconds[row, activity] += seconds
        if call.remote:  # In a job, a move includes the wait for other processes to reach it.
            self._imbalance += spent[CALLER]["moving"]
        else:
            self._transfer += spent[CALLER]["moving"]
        if runs:
            self.maps += 1
            self._computing += fmean(spent[lane]["computing"] for lane in runs)
            self._transfer += fmean(spent[lane]["moving"] for lane in runs)
            self._off_core += fmean(run.off_core for run in runs.values())
            groups = {bar.group for run in runs.values() for bar in run.collectives}
            # The lanes of different slices do not keep in step, so their intervals do not pair up.
            if call.remote or any(0 < len(group) < len(runs) for group in groups):
                self._imbalance += fmean(spent[lane]["waiting"] for lane in runs)
            else:
                self._imbalance += _imbalance(list(runs.values()))
        kept = {row: rows[row] for row in self.shown_rows() if row in rows}
        for lane in kept.keys() & runs.keys():
            if runs[lane].unlisted:  # The lane's activity after its last bar was not recorded.
                self.gaps = True
                kept[lane] = [b for b in kept[lane] if b.end <= runs[lane].collectives[-1].end]
        self.recent_calls.append(CallTimeline(call.start, call.end, kept))

    def shown_rows(self) -> list[int]:
        """Return the rows that the timeline shows."""
        return [CALLER, *sorted(self.devices)[:KEPT_LANES]]

    def verdict(self, elapsed: float) -> tuple[str, str]:
        """Return the name of the bottleneck, and a sentence with the evidence and a remedy.

        `elapsed` is the length of the trace, including the time between calls.
        """
        fraction = lambda seconds: seconds / max(self.inside, 1e-9)
        per_map = lambda seconds: seconds / max(self.maps, 1)
        overhead = self.inside - self._computing - self._transfer - self._imbalance
        worst = max(self._transfer, self._imbalance, overhead)
        is_significant = fraction(worst) >= _BOTTLENECK_FRACTION
        if self.maps and (
            per_map(max(self._computing, self._transfer / 2, self._imbalance / 2))
            < _MIN_USEFUL_SECONDS
            or (is_significant and worst == overhead > self._computing)
        ):
            return "work too small to split", (
                f"a lane computes for {duration(per_map(self._computing))} in a call that takes "
                f"{duration(per_map(self.inside))}. Use a larger batch, or fewer lanes."
            )
        if self.maps and elapsed > 2 * self.inside:
            return "work outside the lanes", (
                f"{1 - self.inside / elapsed:.0%} of the time passes between calls to fpar. It may "
                "be spent in loading data, in the optimizer, or in a backward() after the call."
            )
        if not self.maps or (is_significant and worst == self._transfer):
            return "transfer", (
                f"{fraction(self._transfer):.0%} of the time in calls is spent moving data. Keep "
                "the parameters on their devices as Shards, prefetch the batches, or do more work "
                "in each call."
            )
        if is_significant and worst == self._imbalance:
            return self._explain_imbalance(fraction(worst))
        evidence = f"the lanes compute for {fraction(self._computing):.0%} of the time in calls."
        if self._off_core > 0.3 * self._computing:
            evidence += (
                f" For {self._off_core / self._computing:.0%} of that time, their threads are not "
                "running. They may be asleep, waiting for a core, or waiting for Python's global "
                "interpreter lock between small ops."
            )
        return "computing", evidence

    def describe_excess_lanes(self) -> str:
        """Return sentences that say why there are too many CPU lanes, or "" if there are not."""
        lanes, cores = self._most_cpu_lanes, usable_cores()
        if lanes <= (enough := min(cores, MAX_DEFAULT_LANES)):
            return ""
        if lanes > cores:
            cost = f"take turns on {cores} CPU{'s' * (cores > 1)}"
        else:
            cost = (
                "queue for Python's global interpreter lock, and in training each lane holds its "
                "own copy of the gradients"
            )
        return (
            f"{lanes} CPU lanes {cost}. Leave devices out of data_parallel and grad_and_value, or "
            f'pass fpar.devices("cpu", {enough}).'
        )

    def describe_compiled(self) -> str:
        """Return a sentence that says which code ran compiled, or "" if none did."""
        if not self.compiled:
            return ""
        percent = lambda seconds: f"{min(seconds / max(self._computing, 1e-9), 1):.0%}"
        ranked = sorted(self.compiled.items(), key=lambda item: -item[1])
        parts = [f"{name} ({percent(seconds)})" for name, seconds in ranked[:_KEPT_NAMES]]
        if len(ranked) > _KEPT_NAMES:
            parts.append(f"{len(ranked) - _KEPT_NAMES} more")
        total = percent(sum(self.compiled.values()))
        return f"{total} of the lanes' computing, in {', '.join(parts)}. The rest ran eagerly."

    def describe_collectives(self) -> str:
        """Return the collectives that took the most time, or "" if there were none."""
        ranked = sorted(self.collectives.items(), key=lambda item: -item[1])
        parts = [
            f"{clip(name, 100)}: {duration(time)}" for name, time in ranked[:_KEPT_COLLECTIVE_NAMES]
        ]
        if len(ranked) > _KEPT_COLLECTIVE_NAMES:
            parts.append(f"{len(ranked) - _KEPT_COLLECTIVE_NAMES} more")
        return "; ".join(parts)

    def _explain_imbalance(self, fraction: float) -> tuple[str, str]:
        if self.remote:
            return "imbalance or transfer", (
                f"{fraction:.0%} of the time in calls is spent on messages between processes. If "
                "the other processes' traces show a similar share, the cause is transfer. "
                "Otherwise, this process is waiting for slower ones."
            )
        busy = {lane: self.seconds[lane, "computing"] for lane in self.devices}
        slow, fast = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
        return "imbalance", (
            f"{fraction:.0%} of the time in calls is spent waiting for the slowest lane. Lane "
            f"{slow} computes for {duration(busy[slow])} and lane {fast} for "
            f"{duration(busy[fast])}. Even out their work, for example with the sizes argument."
        )


def _lane_rows(call: CallRecord, runs: dict[int, LaneRecord]) -> dict[int, list[Bar]]:
    """Return the bars of each lane in a call.

    A lane's time in a collective counts as waiting until the last lane arrives, and as moving from
    then on.
    """
    # A collective is known by its group, and by how many of that group's came before it.
    keys = {lane: _numbered(run.collectives) for lane, run in runs.items()}
    arrivals: dict[tuple[frozenset[int], int], float] = defaultdict(float)
    for lane, run in runs.items():
        for key, bar in zip(keys[lane], run.collectives):
            arrivals[key] = max(arrivals[key], bar.start)
    finish = max((run.end for run in runs.values()), default=0.0)
    if call.remote:  # The other processes' lanes have finished by the time the caller continues.
        finish = min((bar.start for bar in call.moves if bar.start >= finish), default=call.end)
    rows = {}
    for lane, run in runs.items():
        bars = [Bar("moving", "inputs", run.woken, run.start)]
        bars += [Bar("computing", call.name, *interval) for interval in run.compute_intervals()]
        for key, (_, name, start, end, _) in zip(keys[lane], run.collectives):
            all_arrived = end if call.remote else min(arrivals[key], end)
            bars += [
                Bar("waiting", name, start, all_arrived),
                Bar("moving", name, all_arrived, end),
            ]
        bars.append(Bar("waiting", "the other lanes", run.end, finish))
        rows[lane] = sorted((bar for bar in bars if bar.end > bar.start), key=lambda b: b.start)
    return rows


def _numbered(collectives: list[Bar]) -> list[tuple[frozenset[int], int]]:
    counters: dict[frozenset[int], Iterator[int]] = defaultdict(itertools.count)
    return [(bar.group, next(counters[bar.group])) for bar in collectives]


def _by_activity(bars: list[Bar]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for bar in bars:
        seconds[bar.activity] += bar.end - bar.start
    return seconds


def _imbalance(runs: list[LaneRecord]) -> float:
    """Return the time that the average lane loses to the slowest one, over all intervals.

    This compares the intervals' lengths and not their ends, so that a lane that was woken late does
    not count as slow.
    """
    lengths = [[end - start for start, end in run.compute_intervals()] for run in runs]
    for own, run in zip(lengths, runs):
        own[-1] -= run.unlisted
    return sum(max(interval) - fmean(interval) for interval in zip(*lengths))
