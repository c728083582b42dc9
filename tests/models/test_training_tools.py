"""fpar beside the other tools of a training script."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import fpar
from tests.helpers import CPUS, run_script


@pytest.mark.parametrize("inside", [False, True], ids=["backward", "grad_and_value"])
def test_grad_scaler_skips_and_takes_the_same_steps(inside):
    model, x = nn.Linear(4, 2), torch.randn(7, 4)
    twin, params = copy.deepcopy(model), dict(model.named_parameters())
    loss = lambda params, x: functional_call(model, params, x).float().square().mean()

    def split(scaler):
        if not inside:
            return scaler.scale(
                fpar.data_parallel(loss, params, x, CPUS, out_dims="mean")
            ).backward()
        step = fpar.grad_and_value(lambda p, x, scale: loss(p, x) * scale, devices=CPUS)
        for name, grad in step(params, x, scaler.scale(torch.ones(())))[0].items():
            params[name].grad = grad

    def train(module, backward):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-22)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.half):
                backward(scaler)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    whole = lambda scaler: scaler.scale(twin(x).float().square().mean()).backward()
    assert train(model, split) == train(twin, whole) == 256
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=2e-3)


@pytest.mark.slow
def test_loader_workers_forked_after_a_call_can_use_fpar_too():
    run_script("""
        import torch, fpar
        double = lambda x: fpar.data_parallel(torch.mul, 2, x, ["cpu"] * 3)
        x = torch.randn(28, 500)
        collate = lambda rows: double(torch.stack(rows))
        loader = torch.utils.data.DataLoader(
            double(x), 7, num_workers=1, collate_fn=collate, multiprocessing_context="fork"
        )
        for epoch in range(2):
            assert torch.equal(torch.cat([double(batch) for batch in loader]), 8 * x)
    """)


def test_threads_train_one_module_with_weights_of_their_own():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)).double()
    loss = lambda params, x: functional_call(model, params, x).sin().mean()
    weights = lambda: fpar.tree_map(torch.randn_like, dict(model.named_parameters()))
    jobs = [(weights(), torch.randn(7, 4).double()) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(fpar.grad_and_value(loss, devices=CPUS), *zip(*jobs)))
    assert_close(got, [torch.func.grad_and_value(loss)(*job) for job in jobs])
