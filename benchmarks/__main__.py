"""Time fpar against plain torch, torch.func, DDP, FSDP2 and JAX.

    python -m benchmarks                 everything
    python -m benchmarks -s training -w cnn -c plain,fpar,gradient,limit -g default
    python -m benchmarks report          the tables, from all saved results
    python -m benchmarks chart           docs/speed.svg, from the same

The exit status is 1 if a contender raised or disagreed with the others. A missed target is only
reported. Keep the machine otherwise idle: a busy core slows plain torch far more than fpar.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import torch

from benchmarks.race import HEAT, race
from benchmarks.report import GLIBC, markdown
from benchmarks.results import ROOT, Results, merge, read
from benchmarks.sections import SECTIONS
from benchmarks.workers import CORES

# glibc reads these once, as a process starts.
RAISED = dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(2**30))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )

    def add_selection(option: str, choices: Iterable[str]) -> None:
        known = list(dict.fromkeys(choices))

        def names(text: str) -> list[str]:
            if unknown := [name for name in text.split(",") if name not in known]:
                raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not in {','.join(known)}")
            return text.split(",")

        parser.add_argument(f"-{option[0]}", f"--{option}", type=names, help=",".join(known))

    parser.add_argument("command", nargs="?", choices=["run", "report", "chart"], default="run")
    add_selection("sections", SECTIONS)
    add_selection("workloads", (w for section in SECTIONS.values() for w in section.workloads))
    add_selection("contenders", (c for section in SECTIONS.values() for c in section.contenders))
    add_selection("glibc", GLIBC)
    parser.add_argument("-r", "--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument(
        "--budget",
        type=float,
        default=30,
        help=f"seconds after which a workload starts no further {HEAT} rounds (%(default)s)",
    )
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "benchmarks.json")
    parser.add_argument("--child-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    processor = model[1] if model else platform.machine()
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"{processor}, {CORES} cores, {platform.system()}, {versions}."


def chosen(names: Iterable[str], selection: list[str] | None) -> list[str]:
    return [name for name in names if selection is None or name in selection]


def measure(args: argparse.Namespace, glibc: str, run: str) -> None:
    for name in chosen(SECTIONS, args.sections):
        section = SECTIONS[name]
        names = chosen(section.contenders, args.contenders)
        if glibc == "raised" and not (section.raised and args.contenders):
            names = list(section.raised)
        for workload in chosen(section.workloads, args.workloads):
            contenders = {
                c: section.contenders[c]
                for c in names
                if workload in section.only_on.get(c, section.workloads)
            }
            if not contenders:
                continue
            start = time.monotonic()
            outcomes = race(contenders, workload, args.rounds, args.budget)
            case = {"section": name, "glibc": glibc, "workload": workload}
            shared = {**case, "run": run, "machine": machine()}
            merge(args.results, [{**shared, "contender": c, **o} for c, o in outcomes.items()])
            print(f"{name} {workload} {glibc}: {time.monotonic() - start:.0f} s", file=sys.stderr)


def run_selected(args: argparse.Namespace) -> bool:
    """Measure, print the tables, and say whether anything failed."""
    run, settings = str(time.time_ns()), chosen(GLIBC, args.glibc)
    if "default" in settings:
        if tuned := sorted(RAISED.keys() & os.environ.keys()):
            raise SystemExit(f"Unset {' and '.join(tuned)} to measure glibc's default settings.")
        measure(args, "default", run)
    if "raised" in settings and platform.libc_ver()[0] == "glibc":
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--child-of", run]
        subprocess.run(command, env=os.environ | RAISED, check=True)
    records = [record for record in read(args.results) if record["run"] == run]
    if not records:
        raise SystemExit("No case has those sections, workloads, contenders and glibc settings.")
    print(markdown(Results(records)))
    return any("failed" in record for record in records)


def main() -> None:
    args = parse()
    if args.child_of:
        measure(args, "raised", args.child_of)
    elif args.command == "run":
        sys.exit(run_selected(args))
    elif not args.results.exists():
        raise SystemExit(f"{args.results} does not exist: run `python -m benchmarks` first.")
    elif args.command == "report":
        print(markdown(Results(read(args.results))))
    else:
        from benchmarks.chart import draw

        draw(Results(read(args.results)), ROOT / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
