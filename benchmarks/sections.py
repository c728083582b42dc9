"""Which contenders meet on which workloads. The first contender is the others' reference."""

from dataclasses import dataclass, field
from functools import partial

from benchmarks.contenders import accelerator, calls, pmap, training
from benchmarks.workers import Contender
from benchmarks.workloads import MLPS, WORKLOADS


@dataclass
class Section:
    title: str
    workloads: tuple[str, ...]
    contenders: dict[str, Contender]
    only_on: dict[str, tuple[str, ...]] = field(default_factory=dict)
    raised: tuple[str, ...] = ()  # The contenders to time again with glibc's thresholds raised.


SECTIONS = {
    "training": Section(
        "Training step",
        tuple(WORKLOADS),
        {
            "plain": Contender(training.plain),
            "torch.func": Contender(training.torch_func),
            "ddp": Contender(training.ddp, gloo=True),
            "jax": Contender(pmap.training),
            "fpar": Contender(training.grad_and_value),
            "after-plain": Contender(training.after_plain),
            "micro": Contender(training.micro_batches),
            "data_parallel": Contender(training.data_parallel),
            "gradient": Contender(training.gradient_only),
            "limit": Contender(training.limit),
        },
        only_on={"jax": MLPS, "after-plain": ("cnn",), "micro": ("cnn",)},
        raised=("plain", "ddp", "fpar"),
    ),
    "per-sample": Section(
        "Per-sample gradients",
        ("cnn",),
        {"plain": Contender(calls.per_sample_plain), "fpar": Contender(calls.per_sample_lanes)},
        raised=("plain", "fpar"),
    ),
    "inference": Section(
        "Inference",
        ("wide-mlp", "cnn", "transformer"),
        {
            "plain": Contender(calls.inference_plain),
            "fpar": Contender(calls.inference_lanes),
            "limit": Contender(calls.inference_limit),
        },
        raised=("plain", "fpar"),
    ),
    "overhead": Section(
        "A call on resident data",
        ("empty", "psum"),
        {"jax": Contender(pmap.call), "fpar": Contender(calls.overhead)},
    ),
    "scaling": Section(
        "Ten times the size",
        ("leaves", "rows", "lanes"),
        {f"{factor}x": Contender(partial(calls.scaled, factor=factor)) for factor in (1, 10)},
    ),
    "processes": Section(
        "Training step on Gloo processes",
        ("wide-mlp", "cnn", "transformer"),
        {
            "ddp": Contender(training.ddp, gloo=True),
            "fpar": Contender(training.processes, gloo=True),
        },
    ),
    "one-lane": Section(
        "Training step on one accelerator",
        ("cnn", "transformer"),
        {"plain": Contender(accelerator.plain), "fpar": Contender(accelerator.one_lane)},
    ),
    "prefetch": Section(
        "Feeding an accelerator",
        ("wide-mlp", "cnn"),
        {"plain": Contender(accelerator.blocking), "fpar": Contender(accelerator.prefetched)},
    ),
}
