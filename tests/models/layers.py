"""A small instance of each class in `torch.nn` that acts on a batch, with a batch for it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tests.helpers import randn

ROWS = 7


@dataclasses.dataclass
class Layer:
    args: tuple
    inputs: Callable[[], tuple]
    kwargs: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    prepare: Callable[[Any], tuple] = tuple  # From a shard to the layer's arguments.


def rows(*shape):
    return randn(ROWS, *shape, requires_grad=True)


def one(*shape):
    return lambda: (rows(*shape),)


def several(count, *shape):
    return lambda: tuple(rows(*shape) for _ in range(count))


def ids(high, *shape, low=0):
    return torch.randint(low, high, (ROWS, *shape))


def signs(*shape):
    return ids(2, *shape).double() * 2 - 1


def chances(*shape):
    return rows(*shape).detach().sigmoid().requires_grad_()


def unpooling(n):
    pool = getattr(nn, f"MaxPool{n}d")(2, return_indices=True)
    return Layer((2,), one(2, *[4] * n), prepare=lambda shard: pool(*shard))


def loss(inputs, *args, **options):
    return Layer(args, inputs, options={"out_dims": "mean", **options})


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)


def decoder_layer():
    return nn.TransformerDecoderLayer(4, 2, 8, 0.0, batch_first=True)


ELEMENTWISE = """AlphaDropout CELU Dropout ELU FeatureAlphaDropout GELU GLU Hardshrink Hardsigmoid
    Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid
    Softplus Softshrink Softsign Tanh Tanhshrink Flatten Softmax2d"""
IMAGES, SEQUENCES, PAIRS = one(4, 4, 4), one(3, 4), several(2, 4)
FIRST = {"batch_first": True}
TIME_MAJOR = lambda: (randn(3, ROWS, 4, requires_grad=True),)


def catalogue():
    """By class name. It is a function so that the layers inside the arguments are new."""
    layers = {name: Layer((), IMAGES) for name in ELEMENTWISE.split()}
    for n in 1, 2, 3:
        x = one(2, *[4] * n)
        for name, args in {
            "AdaptiveAvgPool": (2,),
            "AdaptiveMaxPool": (2,),
            "AvgPool": (2,),
            "BatchNorm": (2,),
            "CircularPad": (1,),
            "ConstantPad": (1, 0.5),
            "Conv": (2, 3, 2),
            "ConvTranspose": (2, 3, 2),
            "Dropout": (),
            "InstanceNorm": (2, 1e-5, 0.1, True, True),
            "LPPool": (2, 2),
            "LazyBatchNorm": (),
            "LazyConv": (3, 2),
            "LazyConvTranspose": (3, 2),
            "LazyInstanceNorm": (),
            "MaxPool": (2,),
            "ReflectionPad": (1,),
            "ReplicationPad": (1,),
            "ZeroPad": (1,),
        }.items():
            layers[f"{name}{n}d"] = Layer(args, x)
        layers[f"MaxUnpool{n}d"] = unpooling(n)
    for name in "RNN", "GRU", "LSTM":
        dims = {"in_dims": 1, "out_dims": 1}
        layers[name] = Layer((4, 3, 2), TIME_MAJOR, {"bidirectional": True}, dims)
        layers[f"{name}Cell"] = Layer((4, 3), one(4))
    for name in "HuberLoss", "L1Loss", "MSELoss", "PoissonNLLLoss", "SmoothL1Loss":
        layers[name] = loss(PAIRS)
    for name in "BCELoss", "BCEWithLogitsLoss", "MultiLabelSoftMarginLoss":
        layers[name] = loss(lambda: (chances(4), chances(4).detach()))
    for name in "HingeEmbeddingLoss", "SoftMarginLoss":
        layers[name] = loss(lambda: (rows(4), signs(4)))
    for name in "TripletMarginLoss", "TripletMarginWithDistanceLoss":
        layers[name] = loss(several(3, 4))
    for name in "Softmax", "Softmin", "LogSoftmax":
        layers[name] = Layer((1,), IMAGES)
    classes = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=torch.double)
    labelled = lambda: (rows(4), ids(4))
    by_class = lambda shard: classes[shard[1]].sum()
    return layers | {
        "AdaptiveLogSoftmaxWithLoss": Layer(
            (4, 4, [2], 2.0), labelled, options={"out_dims": {"loss": "mean"}}
        ),
        "Bilinear": Layer((4, 4, 3), PAIRS),
        "CTCLoss": loss(
            lambda: (*TIME_MAJOR(), ids(4, 1, low=1), ids(4, low=2), ids(2, low=1)),
            in_dims=(1, 0, 0, 0),
        ),
        "ChannelShuffle": Layer((2,), IMAGES),
        "CosineEmbeddingLoss": loss(lambda: (*PAIRS(), signs())),
        "CosineSimilarity": Layer((), PAIRS),
        "CrossEntropyLoss": loss(labelled, classes, weight=by_class),
        "CrossMapLRN2d": Layer((3,), IMAGES),
        "Embedding": Layer((9, 3), lambda: (ids(9, 2),), {"padding_idx": 0}),
        "EmbeddingBag": Layer((9, 3), lambda: (ids(9, 2),)),
        "Fold": Layer((3, 2), one(4, 4)),
        "FractionalMaxPool2d": Layer((2, 3), one(2, 9, 9)),
        "FractionalMaxPool3d": Layer((2, 3), one(2, 9, 9, 9)),
        "GaussianNLLLoss": loss(lambda: (*PAIRS(), chances(4))),
        "GroupNorm": Layer((2, 4), IMAGES),
        "KLDivLoss": loss(lambda: (rows(4), chances(4)), None, None, "batchmean"),
        "LayerNorm": Layer((4,), IMAGES),
        "LazyLinear": Layer((3,), SEQUENCES),
        "Linear": Layer((4, 3), SEQUENCES),
        "LinearCrossEntropyLoss": loss(labelled, 4, 4),
        "LocalResponseNorm": Layer((2,), IMAGES),
        "MarginRankingLoss": loss(lambda: (rows(), rows(), signs())),
        "MultiLabelMarginLoss": loss(lambda: (rows(4), ids(4, 4, low=-1))),
        "MultiMarginLoss": loss(labelled),
        "MultiheadAttention": Layer((4, 2), several(3, 3, 4), FIRST),
        "NLLLoss": loss(labelled, classes, weight=by_class),
        "NLLLoss2d": loss(lambda: (rows(4, 2, 2), ids(4, 2, 2))),
        "PairwiseDistance": Layer((), PAIRS),
        "PixelShuffle": Layer((2,), IMAGES),
        "PixelUnshuffle": Layer((2,), IMAGES),
        "RMSNorm": Layer((4,), IMAGES),
        "Sequential": Layer((nn.Linear(4, 3), nn.Tanh()), SEQUENCES),
        "SyncBatchNorm": Layer((4,), IMAGES),
        "Threshold": Layer((0.1, 2.0), IMAGES),
        "Transformer": Layer((4, 2, 1, 1, 8, 0.0), several(2, 3, 4), FIRST),
        "TransformerDecoder": Layer((decoder_layer(), 2), several(2, 3, 4)),
        "TransformerDecoderLayer": Layer((4, 2, 8, 0.0), several(2, 3, 4), FIRST),
        "TransformerEncoder": Layer((encoder_layer(), 2), SEQUENCES),
        "TransformerEncoderLayer": Layer((4, 2, 8, 0.0), SEQUENCES, FIRST),
        "Unflatten": Layer((1, (2, 2)), IMAGES),
        "Unfold": Layer((2,), IMAGES),
        "Upsample": Layer((5,), IMAGES),
        "UpsamplingBilinear2d": Layer((5,), IMAGES),
        "UpsamplingNearest2d": Layer((5,), IMAGES),
    }
