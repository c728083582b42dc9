"""Each collective beside its definition: a function from the lanes' inputs to their outputs."""

import functools
import operator

import torch

import fpar


def psum(xs):
    return [sum(xs) for _ in xs]


def pmean(xs, weights=None):
    weights = weights or [1] * len(xs)
    return [sum(w * x for w, x in zip(weights, xs) if w) / sum(weights) for _ in xs]


def pmax(xs):
    return [torch.stack(xs).amax(0) for _ in xs]


def pmin(xs):
    return [torch.stack(xs).amin(0) for _ in xs]


def all_reduce(xs, op):
    return [functools.reduce(op, xs) for _ in xs]


def all_gather(xs, dim=0, tiled=False):
    return [(torch.cat if tiled else torch.stack)(xs, dim) for _ in xs]


def _split(x, count, dim, tiled):
    return x.tensor_split(count, dim) if tiled else x.unbind(dim)


def psum_scatter(xs, dim=0, tiled=False):
    return list(_split(sum(xs), len(xs), dim, tiled))


def all_to_all(xs, split_dim, concat_dim, tiled=False):
    parts = [_split(x, len(xs), split_dim, tiled) for x in xs]
    return [(torch.cat if tiled else torch.stack)(column, concat_dim) for column in zip(*parts)]


def ppermute(xs, perm):
    sources = {to: source for source, to in perm}
    return [xs[sources[i]] if i in sources else 0 * x for i, x in enumerate(xs)]


def pbroadcast(xs, source=0):
    return [xs[source] for _ in xs]


def _both(definition, **options):
    collective = getattr(fpar, definition.__name__)
    return functools.partial(collective, **options), functools.partial(definition, **options)


# For three lanes, each with a tensor of shape (3, 2). All lanes' outputs have one shape.
CASES = {
    "psum": _both(psum),
    "pmean": _both(pmean),
    "weighted pmean": (
        lambda x: fpar.pmean(x, weight=[1, 2, 4][fpar.axis_index()]),
        lambda xs: pmean(xs, [1, 2, 4]),
    ),
    "pmax": _both(pmax),
    "pmin": _both(pmin),
    "prod": (lambda x: fpar.all_reduce(x, op="prod"), lambda xs: all_reduce(xs, operator.mul)),
    "all_gather": _both(all_gather, dim=-1),
    "tiled all_gather": _both(all_gather, dim=1, tiled=True),
    "psum_scatter": _both(psum_scatter),
    "tiled psum_scatter": _both(psum_scatter, tiled=True),
    "all_to_all": _both(all_to_all, split_dim=0, concat_dim=1),
    "tiled all_to_all": _both(all_to_all, split_dim=-2, concat_dim=-1, tiled=True),
    "ring": _both(ppermute, perm=[(0, 1), (1, 2), (2, 0)]),
    "partial ppermute": _both(ppermute, perm=[(2, 0), (0, 1)]),
    "pbroadcast": _both(pbroadcast, source=1),
}


def stacked(definition):
    """The definition as a function of one tensor, with the lanes along its first dimension."""
    return lambda x: torch.stack(definition(list(x.unbind())))
