"""Each of torch's own layers gives the one-device answer, forward and backward."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.func import functional_call

import fpar
from tests.helpers import CPUS, randn, same
from tests.models.layers import ROWS, catalogue

# Deprecations of the layers themselves.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

CLASSES = {
    name for name, cls in vars(nn).items() if isinstance(cls, type) and issubclass(cls, nn.Module)
}
NOT_LAYERS = {"Container", "DataParallel", "Module", "RNNBase", "RNNCellBase"}
NOT_LAYERS |= {"ModuleDict", "ModuleList", "ParameterDict", "ParameterList"}
NAMES = sorted(CLASSES & set(catalogue()))
CALLS = {
    "functional_call": lambda layer: functools.partial(functional_call, layer),
    "functional": lambda layer: lambda params, args: fpar.functional(layer)(params, *args),
}


def is_random(name, training):
    return "Fractional" in name or (training and ("Dropout" in name or name == "RReLU"))


def build(name, training):
    spec = catalogue()[name]
    layer, inputs = getattr(nn, name)(*spec.args, **spec.kwargs).double(), spec.inputs()
    if "Lazy" in name:
        layer(*inputs)
    for parameter in layer.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return spec, layer.train(training), inputs


def gradients(output, params, inputs):
    outputs = [y for y in fpar.tree_leaves(output) if y.requires_grad]
    sources = [x for x in fpar.tree_leaves([params, inputs]) if x.requires_grad]
    return torch.autograd.grad(sum(y.sin().sum() for y in outputs), sources, materialize_grads=True)


def test_every_class_is_swept():
    assert set(NAMES) == CLASSES - NOT_LAYERS


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "name, training",
    [(name, mode) for name in NAMES for mode in (True, False) if not is_random(name, mode)],
)
def test_layer_matches_one_device(name, training, call):
    spec, layer, inputs = build(name, training)
    twin, apply = copy.deepcopy(layer), CALLS[call](layer)
    params = {key: p.detach().clone().requires_grad_() for key, p in layer.named_parameters()}
    for parameter in layer.parameters():  # So that using the layer's own weights would show.
        parameter.data.zero_()

    def fn(params, shard):
        with fpar.sync_batch_norm() if "BatchNorm" in name else contextlib.nullcontext():
            return apply(params, spec.prepare(shard))

    got = fpar.data_parallel(fn, params, inputs, CPUS, **spec.options)
    want = twin(*spec.prepare(inputs))
    same(got, want)
    same(gradients(got, params, inputs), gradients(want, list(twin.parameters()), inputs))
    same(dict(layer.named_buffers()), dict(twin.named_buffers()))
    if not training:
        with torch.no_grad():  # Attention has a fast path for this.
            got = fpar.data_parallel(fn, params, inputs, CPUS, **spec.options)
            same(got, twin(*spec.prepare(inputs)))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "name, training",
    [(name, mode) for name in NAMES for mode in (True, False) if is_random(name, mode)],
)
def test_random_layer_matches_one_device_given_the_lanes_draws(name, training, call):
    _, layer, (x,) = build(name, training)

    def fn(_, x):
        torch.manual_seed(fpar.axis_index())
        return CALLS[call](layer)({}, (x,))

    def alone(seed, piece):
        torch.manual_seed(seed)
        return layer(piece)

    got = fpar.data_parallel(fn, (), x, CPUS)
    want = torch.cat([alone(*pair) for pair in enumerate(x.tensor_split(3))])
    same((got, gradients(got, (), x)), (want, gradients(want, (), x)))


def test_embedding_with_max_norm_is_refused_since_it_writes_to_its_weight():
    layer = nn.Embedding(9, 3, max_norm=0.1)
    with pytest.raises(RuntimeError, match=r"modified params\['weight'\] in place"):
        fpar.data_parallel(
            fpar.functional(layer), dict(layer.named_parameters()), torch.arange(ROWS), CPUS
        )


def test_embedding_bag_with_offsets_takes_its_bags_as_items():
    layer, bags = nn.EmbeddingBag(9, 3).double(), [torch.randint(9, (n + 1,)) for n in range(ROWS)]

    def fn(params, bags):
        offsets = torch.tensor([0, *map(len, bags[:-1])]).cumsum(0)
        return functional_call(layer, params, (torch.cat(bags), offsets))

    params = dict(layer.named_parameters())
    same(fpar.data_parallel(fn, params, bags, CPUS, in_dims="items"), fn(params, bags))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_encoder_with_a_padding_mask_matches_on_its_fast_path():
    _, layer, _ = build("TransformerEncoder", training=False)
    batch = randn(ROWS, 7, 4), torch.arange(7) > torch.arange(ROWS)[:, None]
    fn = lambda _, batch: fpar.functional(layer)({}, batch[0], src_key_padding_mask=batch[1])
    with torch.no_grad():
        same(fpar.data_parallel(fn, (), batch, CPUS), layer(batch[0], None, batch[1]))
