"""Train with checkpoints, and resume from the last one after a restart.

    torchrun --nproc-per-node 2 --max-restarts 3 docs/examples/resume.py checkpoints

If you kill a worker while it runs, torchrun restarts all the workers. They resume from the last
checkpoint, and end with the same weights as a run that was not interrupted.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fpar

STEPS, SAVE_EVERY = 200, 20
folder = Path(sys.argv[1])

devices = fpar.distributed.init()
home = devices[fpar.distributed.process_index()]
say = print if fpar.distributed.process_index() == 0 else lambda *_, **__: None

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1)).to(home)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
params, forward = dict(model.named_parameters()), fpar.functional(model)
gradient = fpar.grad_and_value(lambda p, batch: F.mse_loss(forward(p, batch[0]), batch[1]))

state = {"model": model, "optimizer": optimizer, "step": 0}
if (folder / ".metadata").exists():  # This file appears only once a save is complete.
    state = fpar.load(folder, state)
    say(f"resumed after step {state['step']}", flush=True)

for step in range(state["step"] + 1, STEPS + 1):
    torch.manual_seed(step)  # Every process and every resumed run draws the same batch.
    x = torch.randn(50, 8)
    grads, loss = gradient(params, (x, x.sin().sum(1, keepdim=True)))
    fpar.set_grads(params, grads)
    optimizer.step()
    if step % SAVE_EVERY == 0:
        fpar.save(folder, {**state, "step": step})
        say(f"saved step {step}, loss {loss:.4f}", flush=True)

if fpar.distributed.process_index() == 0:
    torch.save(model.state_dict(), folder / "final.pt")
