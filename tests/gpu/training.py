"""A short training run in any layout, and the same run in plain torch on the CPU."""

import copy

import torch
from torch import nn
from torch.func import functional_call

import fpar
from tests.helpers import randn, same

LAYOUTS = {
    "plain": lambda params, devices: params,
    "resident": lambda params, devices: fpar.replicate(params, devices, detach=True),
    "sharded": fpar.shard,
}
ROWS = 19
MAX_NORM = 0.1


def network(*middle):
    """The second Linear is large enough to travel alone, and the other leaves in a bucket."""
    layers = nn.Linear(4, 300), *middle, nn.Tanh(), nn.Linear(300, 300), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(300, 2)).double()


def batches(count):
    return list(randn(count, ROWS, 4))


def optimizer(params):
    return torch.optim.SGD(params, 0.1, momentum=0.9)


class Training:
    """Trains a copy of `model`, which starts on `home`, with clipping and momentum."""

    def __init__(self, model, layout, devices, home, **options):
        self.original, self.layout = model, layout
        self.model = copy.deepcopy(model).to(home)
        self.params = LAYOUTS[layout](dict(self.model.named_parameters()), devices)
        self._optimizer = optimizer(fpar.tree_leaves(self.params))
        loss = lambda params, x: functional_call(self.model, params, x).sub(1).square().mean()
        self._gradient = fpar.grad_and_value(loss, devices=devices, **options)

    def step(self, batch):
        grads, _ = self._gradient(self.params, batch)
        fpar.set_grads(self.params, fpar.clip_by_global_norm(grads, MAX_NORM)[0])
        self._optimizer.step()

    def assert_matches_plain_torch(self, batches):
        """Compare the weights with those of a run on these batches, and return that run's model."""
        model = copy.deepcopy(self.original)
        plain = optimizer(model.parameters())
        for x in batches:
            plain.zero_grad()
            model(x.cpu()).sub(1).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            plain.step()
        same(self._whole_params(), dict(model.named_parameters()))
        return model

    def _whole_params(self):
        if self.layout == "resident":
            return fpar.gather(self.params, dim=None)
        return fpar.gather(self.params) if self.layout == "sharded" else self.params
