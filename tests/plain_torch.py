"""Programs that use no fpar, and that touch all that it patches. Each returns what it observed."""

import contextlib
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fpar

X = torch.tensor([0.5, 1.0, 2.0])


def scalar(x):
    return x.sin().sum()


def dual_level(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x).sin()).tangent


def entered_level(x):
    level = forward_ad.enter_dual_level()
    tangent = forward_ad.unpack_dual(forward_ad.make_dual(x, x).sin()).tangent
    forward_ad.exit_dual_level(level=level)
    return tangent


def draws(x):
    torch.manual_seed(1)
    state = torch.get_rng_state()
    with torch.random.fork_rng():
        first = F.dropout(x) + torch.randn(3)
    torch.set_rng_state(state)
    return first + torch.rand_like(x) + torch.initial_seed()


def programs():
    torch.manual_seed(0)
    layer = nn.Linear(3, 3)

    def hooked(x):
        with layer.register_forward_hook(lambda module, args, y: y + 1):
            return layer(x)

    return {
        "grad": func.grad(scalar),
        "vjp": lambda x: func.vjp(torch.sin, x)[1](x)[0],
        "jvp": lambda x: func.jvp(torch.sin, (x,), (x,))[1],
        "vmap": func.vmap(torch.sin),
        "jacrev": func.jacrev(torch.sin),
        "jacfwd": func.jacfwd(torch.sin),
        "hessian": func.hessian(scalar),
        "linearize": lambda x: func.linearize(torch.sin, x)[1](x),
        "functionalize": func.functionalize(lambda x: x.clone().add_(1)),
        "functional_call": lambda x: func.functional_call(layer, {"bias": x}, x),
        "dual_level": dual_level,
        "entered_level": entered_level,
        "hooked": hooked,
        "dropout": lambda x: F.dropout(x) + torch.rand(3),
        "draws": draws,
        "checkpoint": lambda x: checkpoint(F.dropout, x, use_reentrant=False),
    }


class Exported(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, x):
        return self.program(x)


def outcome(run):
    torch.manual_seed(0)
    try:
        return run()
    except Exception as error:
        # torch 2.11 leaves a forward-mode level open when tracing fails.
        with contextlib.suppress(RuntimeError):
            torch._C._exit_dual_level(level=0)
        forward_ad._current_level = -1
        return type(error).__name__


def compiled(program, fullgraph):
    graphs = []
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph
    return torch.compile(program, backend=backend, fullgraph=fullgraph)(X).tolist(), graphs


def exported(program, strict):
    exported = torch.export.export(Exported(program), (X,), strict=strict)
    return [str(node.target).partition(" at ")[0] for node in exported.graph.nodes]


def observe():
    found = {}
    for name, program in programs().items():
        runs = [lambda p=program: p(X).tolist()]
        runs += [lambda p=program, on=on: compiled(p, on) for on in (False, True)]
        if name in ("jvp", "vmap", "functional_call", "dropout"):
            runs += [lambda p=program, on=on: exported(p, on) for on in (False, True)]
        found[name] = list(map(outcome, runs))
    if torch.__version__ < "2.12" and found["entered_level"][1] == "TorchRuntimeError":
        # torch 2.11 cannot compile `enter_dual_level`. Once it is patched, the RuntimeError comes
        # from the compiler, as this subclass.
        found["entered_level"][1] = "RuntimeError"
    assert found["jvp"][2][1], "jvp should compile as one graph"
    return found


def main(order):
    warnings.simplefilter("ignore")
    if order == "dynamo first":
        print(observe())
    else:
        assert "torch._dynamo" not in sys.modules
    fpar.data_parallel(lambda w, x: w * x, 2.0, X, ["cpu"] * 3)
    print(observe())
