"""Train with checkpoints, and resume from the last one after a restart.

    torchrun --nproc-per-node 2 --max-restarts 3 docs/examples/resume.py checkpoints

Kill a worker while it runs: torchrun starts them all again, and the final weights are the same.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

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


def state():
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))


# A checkpoint's metadata is written last, so one that was cut short is passed over.
start = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
if start:
    saved = state()
    dcp.load(saved, checkpoint_id=folder / str(start))
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    say(f"resumed after step {start}", flush=True)

for step in range(start + 1, STEPS + 1):
    torch.manual_seed(step)  # Each step's batch depends only on its number.
    x = torch.randn(50, 8)
    grads, loss = gradient(params, (x, x.sin().sum(1, keepdim=True)))
    for name, param in params.items():
        param.grad = grads[name]
    optimizer.step()
    if step % SAVE_EVERY == 0:
        dcp.save(state(), checkpoint_id=folder / str(step))
        say(f"saved step {step}, loss {loss:.4f}", flush=True)

if fpar.distributed.process_index() == 0:
    torch.save(model.state_dict(), folder / "final.pt")
