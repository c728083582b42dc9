"""What a trace concludes from given times. No real call can be made to take exactly those."""

import pytest

from fpar._display.trace_stats import Bar, CallRecord, LaneRecord, TraceStats


def verdict(*computing, moving=0.0, overhead=0.0, outside=0.0, off_core=0.0, **options):
    """For one call in which each lane computes for so many milliseconds."""
    start = moving / 1e3
    end = start + (max(computing, default=0) + overhead) / 1e3
    runs = {
        lane: LaneRecord("cpu", start, start, start + ms / 1e3, off_core=off_core / 1e3)
        for lane, ms in enumerate(computing)
    }
    stats = TraceStats()
    stats.add(CallRecord("f", 0, end, [Bar("moving", "scatter", 0, start)], runs, **options))
    return ": ".join(stats.verdict(end + outside / 1e3))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (verdict(50, 48, 49, moving=2), "computing: the lanes compute for 94%"),
        (verdict(20, 80, 20), "imbalance: 50% "),
        (verdict(20, 80, 10), "Lane 1 computes for 80 ms and lane 2 for 10 ms"),
        (verdict(20, 20, 20, moving=30), "transfer: 60% "),
        (verdict(0.1, 0.1, 0.1, moving=30), "transfer: 100% "),
        (verdict(moving=5), "transfer: 100% "),
        (verdict(0.1, 0.4, 0.1, moving=0.5), "too small to split: a lane computes for 200 µs"),
        (verdict(2, 2, 2, overhead=5), "too small to split"),
        (verdict(2, overhead=18, remote=True), "imbalance or transfer: 90% "),
        (verdict(2, moving=18, remote=True), "imbalance or transfer: 90% "),
        (verdict(20, 20, 20, outside=60), "outside the lanes: 75% "),
        (verdict(20, 20, 20, off_core=12), "For 60% of that time, their threads are not running"),
    ],
)
def test_verdict_names_the_limit(found, expected):
    assert expected in found


def two_collectives(first, second, cost, remote=False):
    """Lanes compute for `first` seconds each, sum, compute for `second`, and sum again."""
    again, end = max(first) + cost, max(first) + max(second) + 2 * cost
    runs = {}
    for lane, (a, b) in enumerate(zip(first, second)):
        waits = [Bar("waiting", "psum", a, again), Bar("waiting", "psum", again + b, end)]
        runs[lane] = LaneRecord("cpu", 0, 0, end, waits)
    stats = TraceStats()
    stats.add(CallRecord("f", 0, end, [], runs, remote))
    return stats.verdict(end)[0]


def test_collective_is_imbalance_until_the_last_lane_arrives_then_transfer():
    assert two_collectives([9, 1], [1, 9], cost=1) == "imbalance"
    assert two_collectives([5, 5], [5, 5], cost=4) == "transfer"


def test_one_process_cannot_tell_imbalance_from_transfer():
    assert two_collectives([5], [5], cost=4, remote=True) == "imbalance or transfer"
