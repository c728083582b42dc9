"""The jobs that people use torch.func for, against plain loops on one device."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jvp, stack_module_state, vmap

import fpar
from tests.helpers import CPUS, randn, same


def build(*middle):
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 1)).double()


@pytest.fixture
def job():
    model = build()
    loss = lambda params, batch: (
        (functional_call(model, params, batch[0]) - batch[1]).square().mean()
    )
    return loss, dict(model.named_parameters())


def autograd(value, params, **options):
    return dict(zip(params, torch.autograd.grad(value, list(params.values()), **options)))


def test_clipped_per_sample_gradients(job):
    (loss, params), batch = job, (randn(7, 4), randn(7, 1))
    each = [autograd(loss(params, row), params) for row in zip(*batch)]
    norms = [torch.cat([g.flatten() for g in grads.values()]).norm() for grads in each]
    limit = sorted(norms)[3]
    want = {k: sum(g[k] * min(1, limit / n) for g, n in zip(each, norms)) for k in params}

    def clipped_sum(params, batch):
        grads = vmap(grad(loss), (None, 0))(params, batch)
        norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
        return fpar.tree_map(lambda g: torch.tensordot((limit / norms).clamp(max=1), g, 1), grads)

    same(fpar.data_parallel(clipped_sum, params, batch, CPUS, out_dims="sum"), want)


def test_maml_over_tasks(job):
    (loss, params), tasks = job, [(randn(5, 6, 4), randn(5, 6, 1)) for _ in range(2)]
    descend = lambda params, grads: {k: params[k] - 0.1 * grads[k] for k in params}
    total = 0
    for support, query in zip(zip(*tasks[0]), zip(*tasks[1])):
        inner = autograd(loss(params, support), params, create_graph=True)
        total = total + loss(descend(params, inner), query) / 5
    want = autograd(total, params)
    adapted = lambda p, task: loss(descend(p, grad(loss)(p, task[0])), task[1])
    meta = lambda p, tasks: vmap(adapted, (None, 0))(p, tasks).mean()
    same(fpar.grad_and_value(meta, devices=CPUS)(params, tasks), (want, total))
    same(grad(lambda p: fpar.data_parallel(meta, p, tasks, CPUS, out_dims="mean"))(params), want)


@pytest.mark.parametrize("training", [False, True])
def test_ensemble_with_more_members_than_lanes(training):
    members, x = [build(nn.BatchNorm1d(5)).train(training) for _ in range(8)], randn(6, 4)
    params, buffers = stack_module_state(members)
    base = build(nn.BatchNorm1d(5)).train(training).to("meta")
    predict = vmap(lambda state, x: functional_call(base, state, x), (0, None))
    got = fpar.spmd(predict, devices=CPUS, in_dims=(0, None))((params, buffers), x)
    want = torch.stack([member(x) for member in members])
    same(got, want)
    (got.sin().sum() + want.sin().sum()).backward()
    for name, p in params.items():
        same(p.grad, torch.stack([member.get_parameter(name).grad for member in members]))
    same(buffers, stack_module_state(members)[1])


def test_hessian_vector_product(job):
    (loss, params), batch = job, (randn(7, 4), randn(7, 1))
    vector = fpar.tree_map(torch.randn_like, params)
    grads = autograd(loss(params, batch), params, create_graph=True)
    want = autograd(sum((grads[k] * vector[k]).sum() for k in params), params)
    inside = lambda pv, batch: jvp(lambda p: grad(loss)(p, batch), pv[:1], pv[1:])[1]
    same(fpar.data_parallel(inside, (params, vector), batch, CPUS, out_dims="mean"), want)
    step = fpar.grad_and_value(loss, devices=CPUS)
    same(jvp(lambda p: step(p, batch)[0], (params,), (vector,))[1], want)
