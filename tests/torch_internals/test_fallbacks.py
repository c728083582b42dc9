"""Where fpar can do without one of torch's internals, a change in it leaves the answers right."""

import pytest
import torch
import torch.nn.functional as F
from torch._C._dynamo import eval_frame

import fpar
from fpar._torch import lookups, native, profiler
from tests.helpers import CPUS, same


def profiled_sines():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = fpar.data_parallel(lambda _, x: x.sin(), (), torch.ones(3), CPUS)
    same(out, torch.ones(3).sin())
    return sum(event.name == "aten::sin" for event in profile.events())


@pytest.mark.parametrize("symbol", profiler._NEEDED)
def test_lanes_go_unprofiled_if_a_cpp_function_is_missing(symbol):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native.with_gil, symbol, None)
        assert profiled_sines() < 3
    assert profiled_sines() == 3


def test_lanes_go_unprofiled_if_the_debug_info_does_not_carry_the_profiler(monkeypatch):
    monkeypatch.setattr(profiler, "_GET_INFO", "no_info")
    monkeypatch.setattr(native.with_gil, "no_info", lambda: profiler._Object())
    assert profiled_sines() < 3


def test_torch_differentiates_a_lookup_whose_node_has_changed(monkeypatch):
    table = torch.zeros(lookups.LARGE_TABLE // 4, 4, requires_grad=True)

    def rows_and_gradient():
        table.grad = None
        loss = F.embedding(torch.tensor([1, 1]), table).sum()
        with lookups.lookups_as_rows([loss], [table]) as rows:
            loss.backward()
        return rows, table.grad

    rows, grad = rows_and_gradient()
    assert len(rows) == 1 and grad is None
    monkeypatch.setitem(lookups._LookupNode.__annotations__, "_saved_under_another_name", int)
    rows, grad = rows_and_gradient()
    assert rows == [] and grad[1].tolist() == [2] * 4


def test_lanes_compile_for_themselves_if_dynamos_cache_cannot_be_read(monkeypatch):
    # Without a GPU, torch 2.11's CUDA build crashes once the first thread to compile has exited.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    monkeypatch.delattr(eval_frame, "_debug_get_cache_entry_list")
    double = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)
    x = torch.arange(6.0)
    same(fpar.data_parallel(lambda _, x: double(x), (), x, CPUS), x * 2)
