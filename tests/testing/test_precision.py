"""The checker turns off TF32 and the like, so that it stays strict without false alarms."""

import pytest
import torch

import fpar
from fpar._torch.switches import _PRECISIONS, read_switches, restore_switches
from tests.helpers import CPUS

backends = torch.backends
SETTINGS = {
    "default": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "everything": lambda: setattr(backends, "fp32_precision", "tf32"),
    "matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "oneDNN": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "only RNNs": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "float16": lambda: setattr(backends.cuda.matmul, "allow_fp16_accumulation", True),
}


@pytest.fixture(params=SETTINGS.values(), ids=SETTINGS)
def switches(request):
    before = read_switches()
    request.param()
    yield read_switches()
    restore_switches(before)


def product(w, x):
    """Like a card, which picks a kernel by the batch's size, and may round its inputs in one."""
    precisions = {torch._C._get_fp32_precision_getter(*each) for each in _PRECISIONS}
    is_reduced = precisions - {"none", "ieee"} or backends.cuda.matmul.allow_fp16_accumulation
    return x.half().float() @ w.half().float() if is_reduced and len(x) > 4 else x @ w


def test_reduced_precision_is_no_false_alarm(switches):
    w, x = torch.randn(50, 3), torch.randn(7, 50)
    split = fpar.data_parallel(product, w, x, CPUS)
    assert (split - product(w, x)).abs().max() > 1e-4 * split.abs().max()
    fpar.testing.assert_matches_one_device(product, w, x, CPUS)
    assert read_switches() == switches


def test_fault_as_small_as_the_rounding_of_tf32_is_found(switches):
    faulty = lambda w, x: product(w, x) * (1 + 1e-4 * len(x))
    with pytest.raises(AssertionError, match="depends on other rows"):
        fpar.testing.assert_matches_one_device(faulty, torch.randn(50, 3), torch.randn(7, 50), CPUS)
    assert read_switches() == switches


def test_function_may_use_the_older_switches():
    def fn(w, x):
        assert not (backends.cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32)
        return x * w

    fpar.testing.assert_matches_one_device(fn, torch.ones(()), torch.randn(7), CPUS)
    assert backends.cudnn.allow_tf32
