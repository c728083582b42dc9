"""torch's process-wide switches, such as the attention back ends and the matmul precision.

Their context managers save the old value on entry and restore it on exit. When lanes overlap, one
lane saves the value that another has just set, and restores that for good. So a call saves the
switches before its lanes start, and restores them after they have all ended.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch, checkpoint

C: Any = torch._C
_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]  # A getter and a setter.

_ATTENTION = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_FLAGS = (
    "sdp_priority_order",
    "math_sdp_allow_fp16_bf16_reduction",
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "cudnn_depthwise_kernel",
    "cublas_allow_fp16_accumulation",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "nnpack_enabled",
    "deterministic_fill_uninitialized_memory",
)
_GLOBALS = (
    (checkpoint, "_enable_checkpoint_early_stop"),
    (_python_dispatch, "_is_in_torch_dispatch_mode"),
    (_python_dispatch, "_is_in_non_infra_torch_dispatch_mode"),
    (_python_dispatch, "_is_in_any_mode_without_ignore_compile_internals"),
)
# A general setting is inherited by the specific ones after it, so it has to be restored first.
_PRECISIONS = (
    ("generic", "all"),
    *((library, op) for library in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)


def read_switches() -> list[Any]:
    """The current value of every switch."""
    return [get() for get, _ in _switches()]


def restore_switches(values: list[Any]) -> None:
    """Set the switches that no longer have the `values` which `read_switches` gave."""
    if read_switches() == values:
        return
    for (get, put), value in zip(_switches(), values):
        if get() != value and value is not None:
            put(value)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32 and the other switches that let kernels compute in less than their dtype."""
    values = read_switches()
    try:
        # The older switches are set too, because their getters raise if the newer ones disagree.
        if _or_none(C._get_float32_matmul_precision)() in ("high", "medium"):
            C._set_float32_matmul_precision("highest")
        if _or_none(C._get_cudnn_allow_tf32)():
            C._set_cudnn_allow_tf32(False)
        for precision in _PRECISIONS:
            if C._get_fp32_precision_getter(*precision) not in ("none", "ieee"):
                C._set_fp32_precision_setter(*precision, "ieee")
        matmul = torch.backends.cuda.matmul
        matmul.allow_fp16_accumulation = False
        matmul.allow_fp16_reduced_precision_reduction = False
        matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
        yield
    finally:
        restore_switches(values)


@functools.cache
def _switches() -> list[_Switch]:
    names = [(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in _ATTENTION]
    names += [(f"_get_{name}", f"_set_{name}") for name in _FLAGS]
    names.append(("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit"))
    # Some switches exist only in some versions and builds of torch.
    switches = [(getattr(C, g), _spread(getattr(C, s))) for g, s in names if hasattr(C, g)]
    switches += [
        (torch.get_default_dtype, torch.set_default_dtype),
        (C._get_deterministic_algorithms, C._set_deterministic_algorithms),
        (C._get_deterministic_algorithms_warn_only, _set_warn_only),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.is_anomaly_check_nan_enabled, _set_check_nan),
        (C._check_sparse_tensor_invariants, C._set_check_sparse_tensor_invariants),
        (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        # These two older switches also set the precisions, so they come before those.
        (_or_none(C._get_float32_matmul_precision), C._set_float32_matmul_precision),
        (_or_none(C._get_cudnn_allow_tf32), C._set_cudnn_allow_tf32),
    ]
    for module, name in _GLOBALS:
        if name in (scope := vars(module)):
            switches.append(
                (functools.partial(scope.get, name), functools.partial(setattr, module, name))
            )
    get, put = C._get_fp32_precision_getter, C._set_fp32_precision_setter
    return switches + [
        (functools.partial(get, *p), functools.partial(put, *p)) for p in _PRECISIONS
    ]


def _spread(put: Callable[..., Any]) -> Callable[[Any], Any]:
    """Some getters return a tuple of the setter's arguments."""
    return lambda value: put(*value) if isinstance(value, tuple) else put(value)


def _set_warn_only(warn_only: bool) -> None:
    C._set_deterministic_algorithms(C._get_deterministic_algorithms(), warn_only=warn_only)


def _set_check_nan(check_nan: bool) -> None:
    torch.set_anomaly_enabled(torch.is_anomaly_enabled(), check_nan)


def _or_none(get: Callable[[], Any]) -> Callable[[], Any]:
    """An older getter raises if the user has set the precisions in a way that it cannot express."""

    def lenient() -> Any:
        try:
            return get()
        except RuntimeError:
            return None

    return lenient
