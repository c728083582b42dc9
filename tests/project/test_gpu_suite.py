"""The runner of the GPU tests reports what happened, and never passes without a card."""

import os
import subprocess
import sys
import time

import pytest

from tests.distributed.jobs import all_gone
from tests.gpu import __main__ as runner
from tests.gpu import stages
from tests.gpu.stages import ROOT, Stage


def without_cards(*args):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, "-m", *args], cwd=ROOT, env=env, capture_output=True, text=True
    )


def script(name, source):
    return Stage(name, [sys.executable, "-c", source], "^result", "^detail")


@pytest.mark.slow
def test_without_a_card_it_says_so_and_fails(tmp_path):
    done = without_cards("tests.gpu", "--logs", tmp_path)
    assert done.returncode == 2 and "sees no CUDA card" in done.stderr
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only CUDA's cards can be hidden")
def test_without_a_card_pytest_collects_none_of_its_tests():
    done = without_cards("pytest", "-q", "--collect-only", "tests/gpu")
    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED, done.stdout


def test_every_file_of_tests_is_in_a_stage_and_the_limits_leave_time_for_the_last():
    groups = runner.plan(ROOT)
    used = {str(word) for group, _ in groups for stage in group for word in stage.command}
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("tests/gpu/test_*")} <= used
    assert sum(limit for _, limit in groups[:-1]) + 200 < runner.TOTAL_SECONDS < 590


def test_later_stages_run_after_a_failure_which_the_summary_names(tmp_path, monkeypatch, capsys):
    groups = [
        ([script("fails", "print('result 1\\ndetail 2\\nnoise'); exit(1)")], 60),
        ([script("silent", "pass"), script("works", "print('result 3')")], 60),
    ]
    monkeypatch.setattr(runner, "plan", lambda _: groups)
    monkeypatch.setattr(runner, "why_nothing_can_run", lambda: None)
    monkeypatch.setattr(runner, "machine", lambda: "1 x Card")
    monkeypatch.setattr(sys, "argv", ["", "--logs", str(tmp_path)])
    assert runner.main() == 1
    summary = capsys.readouterr().out.partition("== summary ==")[2]
    for text in "1 x Card", "result 1", "detail 2", "works: passed", "FAILED: fails, silent.":
        assert text in summary
    assert "noise" not in summary
    sys.argv.append("works")
    assert runner.main() == 0


@pytest.mark.slow
def test_a_stage_that_hangs_is_stopped_with_its_children(tmp_path, monkeypatch):
    source = """if True:
        import signal, subprocess, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print(subprocess.Popen(["sleep", "100"]).pid)
        time.sleep(100)
    """
    monkeypatch.setattr(stages, "GRACE_SECONDS", 0.1)
    groups = [([script("hangs", source)], 3), ([script("works", "print('result')")], 60)]
    hangs, works = runner.run(groups, tmp_path, time.monotonic() + 100)
    assert "TIMED OUT" in hangs.summary() and not hangs.passed and works.passed
    assert all_gone([int(hangs.output)])
