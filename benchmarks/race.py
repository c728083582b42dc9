"""Check that a case's contenders agree, then time them in interleaved rounds."""

import math
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from benchmarks.workers import Contender, Failed, Sample, Team, Unavailable

TURN = 0.12  # Seconds of steps in each turn.
SETTLE = 0.015  # Seconds for the last contender's threads to stop spinning.
# Whether glibc trims the heap after each step is partly a process's luck.
# So the processes are replaced after this many rounds.
HEAT = 5
TOLERANCE = 2e-3  # Relative. It leaves room for rounding that flips a ReLU or a max-pool.

Digests = list[tuple[float, np.ndarray]]


def check(answer: Digests, expected: Digests, rival: str) -> None:
    if len(answer) != len(expected):
        raise Failed(f"gave {len(answer)} arrays, but {rival} gave {len(expected)}")
    # A gradient that is zero in theory, such as a bias's before a norm, is all rounding.
    floor = 1e-6 * max(norm for norm, _ in expected)
    for index, ((norm, entries), (true_norm, true_entries)) in enumerate(zip(answer, expected)):
        if not (
            entries.shape == true_entries.shape
            and abs(norm - true_norm) <= TOLERANCE * true_norm + floor
            and np.linalg.norm(entries - true_entries)
            <= TOLERANCE * np.linalg.norm(true_entries) + floor
        ):
            raise Failed(f"array {index} differs from {rival}'s (norms {norm:g}, {true_norm:g})")


def heat(
    contenders: dict[str, Contender], workload: str, rounds: int, order: random.Random
) -> dict[str, list[Sample] | Exception]:
    """Each contender's samples on new processes, or what stopped it."""
    outcomes: dict[str, Any] = {name: [] for name in contenders}

    @contextmanager
    def entered(name: str) -> Iterator[Team]:
        try:
            yield teams[name]
        except (Unavailable, Failed) as error:
            outcomes[name] = error
            teams.pop(name).close()

    with ExitStack() as stack:
        teams = {
            name: stack.enter_context(closing(Team(contender, workload)))
            for name, contender in contenders.items()
        }
        reference: tuple[Digests, str] | None = None
        for name in list(teams):
            with entered(name) as team:
                for answer in filter(None, team.replies()):
                    reference = reference or (answer, name)
                    check(answer, *reference)

        counts = {}
        for name in list(teams):
            with entered(name) as team:
                team.time(1)  # This step may compile.
                if (seconds := team.time(1).seconds) < TURN / 4:
                    seconds = team.time(3).seconds
                counts[name] = math.ceil(TURN / seconds)

        for _ in range(rounds):
            for name in order.sample(list(teams), len(teams)):
                time.sleep(SETTLE)
                with entered(name) as team:
                    outcomes[name].append(team.time(counts[name]))
    return outcomes


def summarize(samples: list[Sample]) -> dict[str, Any]:
    return {
        "seconds": [sample.seconds for sample in samples],
        "faults": statistics.median(sample.faults for sample in samples),
        "peak": max(sample.peak for sample in samples),
        "growth": max(sample.growth for sample in samples),
    }


def race(
    contenders: dict[str, Contender], workload: str, rounds: int, budget: float
) -> dict[str, dict[str, Any]]:
    """Each contender's measurements, or why it was skipped or failed.

    No further heat starts once `budget` seconds have passed since the first, which may compile.
    """
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    stopped: dict[str, dict[str, Any]] = {}
    order, end = random.Random(0), math.inf
    for done in range(0, rounds, HEAT):
        running = {name: contenders[name] for name in contenders if name not in stopped}
        for name, outcome in heat(running, workload, min(HEAT, rounds - done), order).items():
            if isinstance(outcome, list):
                samples[name] += outcome
            elif isinstance(outcome, Unavailable):
                stopped[name] = {"skipped": str(outcome)}
            else:
                print(f"{name} failed on {workload}: {outcome}", file=sys.stderr)
                stopped[name] = {"failed": str(outcome).strip().splitlines()[-1]}
        end = min(end, time.monotonic() + budget)
        if time.monotonic() >= end:
            break
    return {name: stopped.get(name) or summarize(samples[name]) for name in contenders}
