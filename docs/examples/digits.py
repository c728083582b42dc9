"""Train a small convolutional net on handwritten digits, with each batch split over the devices.

The script also compares fpar's gradients and step time with those of plain torch on one device.
"""

import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.func import functional_call
from tqdm import trange

import fpar

torch.manual_seed(0)
device = fpar.devices()[0]
digits = load_digits()
images = F.interpolate(torch.tensor(digits.images[:, None] / 8 - 1).float(), 24, mode="bilinear")
images, labels = images.to(device), torch.tensor(digits.target, device=device)
held_out, training = torch.randperm(len(labels)).tensor_split([360])


def block(a, b):
    return nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(4, b), nn.ReLU(), nn.MaxPool2d(2)


model = nn.Sequential(*block(1, 32), *block(32, 32), nn.Flatten(), nn.Linear(1152, 10))
params = dict(model.to(device).named_parameters())
optimizer = torch.optim.Adam(params.values(), lr=2e-3)


def loss(params, batch):
    x, y = batch
    return F.cross_entropy(functional_call(model, params, x), y)


def one_device(params, batch):
    """Return the gradients and the loss, computed by plain torch for comparison."""
    value = loss(params, batch)
    return dict(zip(params, torch.autograd.grad(value, list(params.values())))), value.detach()


all_devices = fpar.grad_and_value(loss)


def draw_batch():
    rows = training[torch.randint(len(training), (128,))]
    return images[rows], labels[rows]


def train_step(grad_and_value):
    """Update the parameters once, and return the loss and the seconds that the step took."""
    start = time.perf_counter()
    grads, value = grad_and_value(params, draw_batch())
    fpar.set_grads(params, grads)
    optimizer.step()
    return value.item(), time.perf_counter() - start


# Before training, compare the two ways of computing the gradients on the same batch.
batch = draw_batch()
gaps = fpar.tree_map(torch.sub, all_devices(params, batch)[0], one_device(params, batch)[0])
gap = max(leaf.abs().max().item() for leaf in fpar.tree_leaves(gaps))

for _ in (bar := trange(150, desc=f"Training on {device.type}")):
    bar.set_postfix(loss=f"{train_step(all_devices)[0]:.3f}")
with torch.no_grad():
    scores = fpar.data_parallel(fpar.functional(model), params, images[held_out])
print(f"Held-out accuracy: {(scores.argmax(1) == labels[held_out]).float().mean():.1%}")
print(f"Largest difference from the one-device gradient: {gap:.1e}")

# The two kinds of step alternate, so that a change in the machine's load affects both.
times = [(train_step(all_devices)[1], train_step(one_device)[1]) for _ in range(25)]
ours, plain = (1000 * statistics.median(column) for column in zip(*times))
print(f"Step time: {ours:.0f} ms with fpar, {plain:.0f} ms with plain torch ({plain / ours:.2f}x)")
