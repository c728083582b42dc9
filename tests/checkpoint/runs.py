"""A small training run that can be stopped and resumed in any layout."""

import torch
import torch.nn.functional as F

import fpar
from tests.helpers import same

SPLIT = {"w": 1, "b": 0, "out": None, "scale": None}


def weights(seed=0):
    """Three lanes divide none of these evenly, and two of them have fewer elements than lanes."""
    shapes = {"w": (4, 5), "b": (5,), "out": (2,), "scale": ()}
    # They are not random, because the stored checkpoint must outlive torch's generators.
    values = (torch.arange(28, dtype=torch.double).square() + seed).cos().split([20, 5, 2, 1])
    return {name: x.view(shape).clone() for (name, shape), x in zip(shapes.items(), values)}


def loss(params, x):
    hidden = F.gelu(x @ params["w"] + params["b"])
    return (hidden[:, :2] @ params["out"] * params["scale"] - hidden.sum(1)).square().mean()


def batch(step):
    return (torch.arange(28.0, dtype=torch.double).view(7, 4) * (step + 1)).sin()


def adamw(decayed, others):
    return torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0}], 0.1)


def start(params, make_optimizer=adamw):
    """Return all that a run saves. `params` is a dict of leaves in any layout, or Shards of one."""
    pieces = lambda *names: fpar.tree_leaves([_entry(params, name) for name in names])
    optimizer = make_optimizer(pieces("w"), pieces("b", "out", "scale"))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    return {"params": params, "optimizer": optimizer, "schedule": schedule, "step": 0}


def _entry(params, name):
    if type(params) is dict:
        return params[name]
    in_job = fpar.distributed.process_count() > 1
    lanes = [fpar.distributed.process_index()] if in_job else range(len(params))
    return [params[lane][name] for lane in lanes]


def train(state, until):
    gradient = fpar.grad_and_value(loss)
    for step in range(state["step"], until):
        fpar.set_grads(state["params"], gradient(state["params"], batch(step))[0])
        state["optimizer"].step()
        state["schedule"].step()
    return {**state, "step": until}


def unbroken(steps, make_optimizer=adamw):
    """The same run in plain torch."""
    state = start({k: v.requires_grad_() for k, v in weights().items()}, make_optimizer)
    for step in range(steps):
        state["optimizer"].zero_grad()
        loss(state["params"], batch(step)).backward()
        state["optimizer"].step()
        state["schedule"].step()
    return {**state, "step": steps}


def exactly(actual, expected):
    same(actual, expected, atol=0, rtol=0)


class Average:
    """An object of the user's, with a state that it has only after its first use."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Fussy(Average):
    def load_state_dict(self, state):
        self.state = state
        if state["version"] != 1:
            raise KeyError("unknown version")
