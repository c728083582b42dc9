"""Run commands side by side under a time limit, and summarise what they printed."""

import contextlib
import dataclasses
import os
import re
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
GRACE_SECONDS = 4  # After an interrupt, pytest needs this long to report its failures so far.
MAX_LINES = 6


@dataclasses.dataclass
class Stage:
    """A command, which passes if it exits with 0 and prints a line that matches `result`.

    Attributes:
        details: A pattern for further lines that belong in the summary.
    """

    name: str
    command: list
    result: str
    details: str
    env: dict = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Outcome:
    stage: Stage
    status: int | None  # None if it ran out of time.
    seconds: float
    output: str

    def lines(self, pattern):
        return [line for line in self.output.splitlines() if re.search(pattern, line)]

    @property
    def passed(self):
        return self.status == 0 and bool(self.lines(self.stage.result))

    def summary(self):
        verdict = "TIMED OUT" if self.status is None else "passed" if self.passed else "FAILED"
        details = sorted(self.lines(self.stage.details))
        results = self.lines(self.stage.result) or self.output.strip().splitlines()[-1:]
        lines = [f"    {line:.160}" for line in results[-MAX_LINES:] + details[:MAX_LINES]]
        if len(details) > MAX_LINES:
            lines.append(f"    ... and {len(details) - MAX_LINES} more")
        return "\n".join([f"{self.stage.name}: {verdict} after {self.seconds:.0f} s", *lines])


def run_together(stages, limit, logs):
    """Return each stage's outcome after at most `limit` seconds, and a little time to stop."""
    start, running, ended = time.monotonic(), {}, {}

    def wait_until(seconds):
        while len(ended) < len(running) and time.monotonic() < start + seconds:
            time.sleep(0.05)
            for name, process in running.items():
                if name not in ended and process.poll() is not None:
                    ended[name] = time.monotonic() - start

    try:
        for stage in stages:
            running[stage.name] = _start(stage, logs / f"{stage.name}.log")
        wait_until(limit)
        in_time = set(ended)
        for name in running.keys() - in_time:
            _signal(running[name], signal.SIGINT)
        wait_until(limit + GRACE_SECONDS)
    finally:
        for process in running.values():
            _signal(process, signal.SIGKILL)
    return [
        Outcome(
            stage,
            running[stage.name].returncode if stage.name in in_time else None,
            ended.get(stage.name, limit),
            (logs / f"{stage.name}.log").read_text(errors="replace"),
        )
        for stage in stages
    ]


def _start(stage, log):
    env = {**os.environ, "PYTHONPATH": _python_path(), "PYTHONUNBUFFERED": "1", **stage.env}
    with log.open("w") as file:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        return subprocess.Popen(stage.command, cwd=ROOT, env=env, start_new_session=True, **pipes)


def _python_path():
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def _signal(process, number):
    """Send a signal to a stage's process and to all that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    if number == signal.SIGKILL:  # A process that is stuck in the card's driver may never end.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
