"""Importing fpar changes nothing, and its first use checks the internals of torch that it needs."""

import pytest

from tests.helpers import run_script


def test_importing_starts_no_thread_and_patches_nothing():
    run_script("""
        import sys, threading, torch
        watched = [torch, torch.random, torch.autograd.forward_ad, torch.nn.utils.stateless]
        before = [dict(vars(module)) for module in watched]
        import fpar
        assert threading.active_count() == 1 and "torch._dynamo" not in sys.modules
        for module, names in zip(watched, before):
            assert all(getattr(module, name) is value for name, value in names.items())
    """)


@pytest.mark.slow
def test_a_changed_torch_is_reported_on_first_use():
    out = run_script("""
        import torch, fpar
        torch.func.functional_call = lambda: None
        try:
            fpar.parallel_apply(int, devices=["cpu"])
        except RuntimeError as error:
            print(error)
    """)
    assert "has changed" in out and "_functional_call" in out
