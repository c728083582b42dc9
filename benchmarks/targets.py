"""What fpar aims for, with glibc's default settings."""

import statistics
from dataclasses import dataclass

from benchmarks.results import Results, Spread
from benchmarks.sections import SECTIONS
from benchmarks.workloads import LARGE


@dataclass
class Target:
    """Bounds on `top` over `bottom` for each workload, and on their geometric mean."""

    title: str
    section: str
    top: str
    bottom: str
    only: tuple[str, ...] = ()
    least: float | None = None
    most: float | None = None
    mean: float | None = None
    of: str = "seconds"

    @property
    def workloads(self) -> tuple[str, ...]:
        return self.only or SECTIONS[self.section].workloads

    def ratios(self, results: Results, glibc: str) -> dict[str, Spread]:
        return {
            name: ratio
            for name in self.workloads
            if (ratio := results.ratio(self.section, glibc, name, self.top, self.bottom, self.of))
        }

    def verdict(self, values: list[float]) -> str:
        if self.least is not None and any(value < self.least for value in values):
            return "**missed**"
        if self.most is not None and any(value > self.most for value in values):
            return "**missed**"
        if len(values) < len(self.workloads):
            return "incomplete"
        if self.mean is not None and statistics.geometric_mean(values) < self.mean:
            return "**missed**"
        return "met"


TINY = ("tiny-mlp",)
NOISE = 0.1  # The smallest difference in speed that is not a tie.
TARGETS = [
    Target("Speed against plain torch", "training", "plain", "fpar", LARGE, least=0.98, mean=1.2),
    Target("CNN's speed against plain torch", "training", "plain", "fpar", ("cnn",), least=1.3),
    Target("Speed against DDP", "training", "ddp", "fpar", LARGE, least=1.0, mean=1.25),
    Target("Gradient time over the limit", "training", "gradient", "limit", LARGE, most=1.1),
    Target("The same with every core busy", "training", "gradient", "limits", LARGE, most=1.1),
    Target("Tiny step's speed against DDP", "training", "ddp", "fpar", TINY, least=2.5),
    Target("Tiny step's speed against torch.func", "training", "torch.func", "fpar", TINY, least=1),
    Target(
        "Speed of data_parallel and backward against plain torch",
        "training",
        "plain",
        "data_parallel",
        LARGE,
        least=0.95,
    ),
    Target("Peak memory over DDP's total", "training", "fpar", "ddp", most=0.75, of="peak"),
    Target("Empty call's time over JAX's", "overhead", "fpar", "jax", ("empty",), most=2),
    Target("psum's time over JAX's", "overhead", "fpar", "jax", ("psum",), most=1),
    Target("Per-sample speed against vmap(grad)", "per-sample", "plain", "fpar", least=1.3),
    Target("Time at ten times the size", "scaling", "10x", "1x", most=11),
    Target("Memory at ten times the size", "scaling", "10x", "1x", most=11, of="growth"),
    Target("Time on processes over DDP's", "processes", "fpar", "ddp", most=1.05),
    Target(
        "Time over parallelize_module's", "tensor-parallel", "fpar", "parallelize_module", most=1
    ),
    Target("Sharded step's time over FSDP2's", "sharded", "fpar", "fsdp2", most=1),
    Target("Sharded peak memory over FSDP2's", "sharded", "fpar", "fsdp2", most=1.1, of="peak"),
    Target(
        "One accelerator lane's time over plain torch's", "one-lane", "fpar", "plain", most=1.02
    ),
    Target(
        "One accelerator lane's time over ten steps", "one-lane-queued", "fpar", "plain", most=1.02
    ),
    Target("Speed of prefetch against a blocking copy", "prefetch", "plain", "fpar", least=1),
    Target("Compiled speed against plain torch", "training", "plain", "compiled", LARGE, mean=1.4),
    Target("The same, for two", "training", "plain", "compiled", ("cnn", "transformer"), least=1.8),
    Target("The same, for a tiny step", "training", "plain", "compiled", TINY, least=1.1),
    Target("Compiled speed against DDP", "training", "ddp", "compiled", LARGE, mean=1.4),
    *(
        Target(f"Compiled speed against {rival}", "training", rival, "compiled", least=1 - NOISE)
        for rival in ("fpar", "torch.compile", "tuned")
    ),
    Target("Compiled per-sample speed", "per-sample", "plain", "compiled", least=1.5),
    Target("Compiled inference speed", "inference", "plain", "compiled", least=1.2),
    Target("Compiled peak memory over DDP's", "training", "compiled", "ddp", most=0.75, of="peak"),
]
