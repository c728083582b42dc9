"""Which contenders meet on which workloads. The first contender is the others' reference."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from benchmarks.workers import CORES, Contender
from benchmarks.workloads import MLPS, WORKLOADS


@dataclass
class Section:
    title: str
    workloads: tuple[str, ...]
    contenders: dict[str, Contender]
    only_on: dict[str, tuple[str, ...]] = field(default_factory=dict)
    raised: tuple[str, ...] = ()  # The contenders to time again with glibc's thresholds raised.


def entry(path: str, gloo: bool = False, **options: Any) -> Contender:
    """A contender that only its workers import: see `benchmarks.workers`."""
    find = lambda: resolve_name(f"benchmarks.contenders.{path.replace('.', ':')}")
    return Contender(lambda workload: find()(workload, **options), gloo)


def balanced(rows: int) -> list[int]:
    return [len(range(lane, rows, CORES)) for lane in range(CORES)]


SECTIONS = {
    "training": Section(
        "Training step",
        tuple(WORKLOADS),
        {
            "plain": entry("training.plain"),
            "torch.func": entry("training.torch_func"),
            "ddp": entry("training.ddp", gloo=True),
            "jax": entry("pmap.training"),
            "fpar": entry("training.grad_and_value"),
            "compiled": entry("training.grad_and_value", compile=True),
            "torch.compile": entry("training.torch_compile"),
            "tuned": entry("training.torch_compile", tuned=True),
            "after-plain": entry("training.after_plain"),
            "micro": entry("training.micro_batches"),
            "data_parallel": entry("training.data_parallel"),
            "gradient": entry("training.gradient_only"),
            "limit": entry("floors.limit"),
            "limits": entry("floors.limit", gloo=True),
            "bare": entry("floors.bare_lanes"),
            "bare-func": entry("floors.bare_lanes", functional=True),
            "bare-twice": entry("floors.bare_lanes", functional=True, twice=True),
        },
        only_on={
            **dict.fromkeys(["jax", "bare-func", "bare-twice"], MLPS),
            **dict.fromkeys(["after-plain", "micro"], ("cnn",)),
        },
        raised=("plain", "ddp", "fpar", "compiled"),
    ),
    "options": Section(
        "Gradient with other options",
        ("tiny-mlp",),
        {
            "gradient": entry("training.gradient_only"),
            "weight": entry("training.gradient_only", weight=lambda batch: len(batch[0])),
            "sizes": entry("training.gradient_only", sizes=balanced),
            "resident": entry("training.resident_gradient"),
        },
    ),
    "per-sample": Section(
        "Per-sample gradients",
        ("cnn",),
        {
            "plain": entry("calls.per_sample_plain"),
            "fpar": entry("calls.per_sample_lanes"),
            "compiled": entry("calls.per_sample_lanes", compile=True),
            "limits": entry("calls.per_sample_limit", gloo=True),
        },
        raised=("plain", "fpar"),
    ),
    "inference": Section(
        "Inference",
        ("wide-mlp", "cnn", "transformer"),
        {
            "plain": entry("calls.inference_plain"),
            "fpar": entry("calls.inference_lanes"),
            "compiled": entry("calls.inference_lanes", compile=True),
            "limit": entry("calls.inference_limit"),
        },
        raised=("plain", "fpar"),
    ),
    "overhead": Section(
        "A call on resident data",
        ("empty", "psum"),
        {
            "jax": entry("pmap.call"),
            "fpar": entry("calls.overhead"),
            "bare": entry("floors.bare_call"),
            "data_parallel": entry("calls.empty_data_parallel"),
        },
        only_on={"data_parallel": ("empty",)},
    ),
    "scaling": Section(
        "Ten times the size",
        ("leaves", "rows", "lanes"),
        {f"{factor}x": entry("calls.scaled", factor=factor) for factor in (1, 10)},
        raised=("1x", "10x"),
    ),
    "processes": Section(
        "Training step on Gloo processes",
        ("wide-mlp", "cnn", "transformer"),
        {
            "ddp": entry("training.ddp", gloo=True),
            "fpar": entry("training.processes", gloo=True),
        },
    ),
    "tensor-parallel": Section(
        "Tensor-parallel step on Gloo processes",
        ("small-block", "large-block", "four-blocks"),
        {
            "parallelize_module": entry("tensor_parallel.torch_styles", gloo=True),
            "fpar": entry("tensor_parallel.mesh", gloo=True),
        },
    ),
    "sharded": Section(
        "Sharded step with AdamW on Gloo processes",
        ("transformer", "distilgpt2"),
        {"fsdp2": entry("sharded.fsdp2", gloo=True), "fpar": entry("sharded.shard", gloo=True)},
    ),
    "one-lane": Section(
        "Training step on one accelerator",
        ("cnn", "transformer"),
        {"plain": entry("accelerator.plain"), "fpar": entry("accelerator.one_lane")},
    ),
    "one-lane-queued": Section(
        "Ten training steps on one accelerator, with one wait at the end",
        ("cnn", "transformer"),
        {
            "plain": entry("accelerator.plain", steps=10),
            "fpar": entry("accelerator.one_lane", steps=10),
        },
    ),
    "prefetch": Section(
        "Feeding an accelerator",
        ("wide-mlp", "cnn"),
        {"plain": entry("accelerator.blocking"), "fpar": entry("accelerator.prefetched")},
    ),
}
