"""Results as Markdown."""

import statistics
from collections.abc import Iterator

from benchmarks.results import Results, Spread
from benchmarks.sections import SECTIONS
from benchmarks.targets import TARGETS, Target

GLIBC = {"default": "", "raised": ", with glibc's thresholds raised"}
LEGEND = """\
Figures are medians over interleaved rounds, with quartiles in brackets. Speed is the time of the
workload's first contender over this one's, round by round; ~ marks a ratio between separate runs.
Peak is resident memory, summed over a contender's processes; growth is the part that its steps
added. `compiled` is `fpar` with `compile=True`, and `tuned` is `torch.compile` with fpar's options.
`gradient` is `fpar` without the optimizer, and `limit` is one lane's share alone on one
core, also without it. `limits` is `limit` on every core at once, in processes that never talk.
`bare` is lanes with none of fpar's code. `bare-func` also copies the shards and uses torch's
`functional_call`, and `bare-twice` besides waits for all lanes before backward. `micro` takes each
lane's share in two micro-batches, and `after-plain` is `fpar` in a process that has first run plain
steps."""


def table(title: str, header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"### {title}", "", *lines])


def duration(seconds: list[float]) -> str:
    spread = Spread.of(seconds)
    scale, unit = (1e6, "µs") if spread.median < 1e-3 else (1e3, "ms")
    low, median, high = (f"{x * scale:,.1f}" for x in (spread.low, spread.median, spread.high))
    return f"{median} {unit} ({low}–{high})"


def factor(ratio: Spread) -> str:
    return f"{'' if ratio.paired else '~'}{ratio.median:.2f}"


def measurements(results: Results, section: str, glibc: str) -> Iterator[list[str]]:
    contenders = SECTIONS[section].contenders
    for workload in SECTIONS[section].workloads:
        timed = {c: r for c in contenders if (r := results.timed(section, glibc, workload, c))}
        for name, record in timed.items():
            first = next(iter(timed))
            speed = results.ratio(section, glibc, workload, first, name) if name != first else None
            yield [
                workload if name == first else "",
                name,
                duration(record["seconds"]),
                f"{factor(speed)} ({speed.low:.2f}–{speed.high:.2f})" if speed else "",
                f"{record['peak'] / 1e6:,.0f}",
                f"{record['growth'] / 1e6:,.0f}",
                f"{record['faults']:,.0f}",
                str(len(record["seconds"])),
            ]


def goal(target: Target) -> str:
    bounds = {"≥": target.least, "≤": target.most, "geometric mean ≥": target.mean}
    return "; ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)


def outcome(target: Target, ratios: dict[str, Spread]) -> str:
    text = ", ".join(f"{name} {factor(ratio)}" for name, ratio in ratios.items())
    if target.mean is not None and len(ratios) == len(target.workloads):
        mean = statistics.geometric_mean(ratio.median for ratio in ratios.values())
        text += f"; geometric mean {mean:.2f}"
    return text


def verdicts(results: Results) -> Iterator[list[str]]:
    for target in TARGETS:
        default, raised = (target.ratios(results, glibc) for glibc in GLIBC)
        if default or raised:
            verdict = target.verdict([ratio.median for ratio in default.values()])
            figures = outcome(target, default), verdict, outcome(target, raised)
            yield [target.title, goal(target), *figures]


def absences(results: Results) -> str:
    lines = {
        f"- {record['section']}, {record['contender']}: {state}: {record[state]}": None
        for record in results.records.values()
        for state in ("skipped", "failed")
        if state in record
    }
    return "\n".join(lines)


def markdown(results: Results) -> str:
    header = ["Workload", "Contender", "Time", "Speed", "Peak MB", "Growth MB", "Faults", "Rounds"]
    parts = [
        *sorted({record["machine"] for record in results.records.values()}),
        LEGEND,
        *(
            table(section.title + suffix, header, list(measurements(results, name, glibc)))
            for name, section in SECTIONS.items()
            for glibc, suffix in GLIBC.items()
        ),
        table(
            "Targets",
            ["Measure", "Target", "Measured", "Verdict", "Thresholds raised"],
            list(verdicts(results)),
        ),
        absences(results),
    ]
    return "\n\n".join(filter(None, parts))
