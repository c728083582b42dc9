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
FEWEST_ROUNDS = 5
TOLERANCE = 2e-3  # Rounding that flips a ReLU or a max-pool moves a gradient by up to this much.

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


def summarize(samples: list[Sample]) -> dict[str, Any]:
    return {
        "seconds": [sample.seconds for sample in samples],
        "faults": statistics.median(sample.faults for sample in samples),
        "peak": samples[-1].peak,
        "growth": samples[-1].growth,
    }


def race(
    contenders: dict[str, Contender], workload: str, rounds: int, budget: float
) -> dict[str, dict[str, Any]]:
    """Each contender's measurements, or why it was skipped or failed.

    Rounds stop early once they have taken `budget` seconds, but not before `FEWEST_ROUNDS`.
    """
    results: dict[str, dict[str, Any]] = {}

    @contextmanager
    def entered(name: str) -> Iterator[Team]:
        try:
            yield teams[name]
        except Unavailable as error:
            results[name] = {"skipped": str(error)}
            teams.pop(name).close()
        except Failed as error:
            print(f"{name} failed on {workload}: {error}", file=sys.stderr)
            results[name] = {"failed": str(error).strip().splitlines()[-1]}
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
                seconds = team.time(1).seconds
                if seconds < 5 * TURN:
                    seconds = team.time(3).seconds
                counts[name] = math.ceil(TURN / seconds)

        samples: dict[str, list[Sample]] = {name: [] for name in teams}
        order, end = random.Random(0), time.monotonic() + budget
        for done in range(rounds):
            if done >= FEWEST_ROUNDS and time.monotonic() > end:
                break
            for name in order.sample(list(teams), len(teams)):
                time.sleep(SETTLE)
                with entered(name) as team:
                    samples[name].append(team.time(counts[name]))
        results.update({name: summarize(samples[name]) for name in teams})
    return {name: results[name] for name in contenders}
