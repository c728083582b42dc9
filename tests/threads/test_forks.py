"""CPU lanes work in a forked child."""

import sys

import pytest

from tests.helpers import run_script

posix = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, forks or signals")


@pytest.mark.slow
@posix
def test_calls_work_in_a_forked_child():
    run_script("""
        import os, torch, fpar
        def check():
            x = torch.randn(700, 500)
            y = fpar.data_parallel(lambda _, x: x.sin(), None, x, ["cpu"] * 3)
            assert torch.allclose(y, x.sin())
        check()
        if (child := os.fork()) == 0:
            check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        check()
    """)


@pytest.mark.slow
@posix
@pytest.mark.parametrize("called_before", [True, False])
def test_a_forked_child_uses_openmp_only_if_the_parent_let_its_threads_go(called_before):
    run_script(f"""
        import os, threading, torch, fpar
        torch.set_num_threads(3)
        name = lambda: threading.current_thread().name
        pooled = lambda: any("fpar" in n for n in fpar.parallel_apply(name, devices=["cpu"] * 3))
        torch.randn(700, 500).sin()
        assert not ({called_before} and pooled())
        if (child := os.fork()) == 0:
            os._exit(pooled())
        assert bool(os.waitpid(child, 0)[1]) != {called_before}
    """)
