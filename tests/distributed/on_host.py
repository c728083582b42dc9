"""Check a step against one device, then train until the link is cut."""

import torch

import fpar


def loss(w, x):
    return (x @ w).tanh().square().mean()


if __name__ == "__main__":
    fpar.distributed.init(timeout=5)
    me = fpar.distributed.process_index()
    torch.manual_seed(0)
    w, x = torch.randn(1100, 1100) / 30, torch.randn(7, 1100)
    step, rows = fpar.grad_and_value(loss), fpar.distributed.local(x.split([5, 2])[me])
    for _ in range(2):
        torch.testing.assert_close(step(w, rows), torch.func.grad_and_value(loss)(w, x))
    print(f"process {me} of {fpar.distributed.process_count()} agrees", flush=True)
    try:
        while True:
            step(w, rows)
    except RuntimeError as error:
        print(f"stopped: {error}", flush=True)
