"""Every kind of container is split, and comes back as it was."""

import collections
import dataclasses
import functools
import types
from collections.abc import Mapping, MutableMapping
from typing import Any

import pytest
import torch
from torch.utils import _pytree

import fpar
from tests.helpers import CPUS, Batch, randn, same


def echo(tree, check=lambda shard: None, **options):
    """The tree after a trip through the lanes, with each of its tensors doubled."""

    def fn(_, shard):
        assert type(shard) is type(tree)
        check(shard)
        return fpar.tree_map(lambda x: 2 * x, shard)

    result = fpar.data_parallel(fn, (), tree, CPUS, **options)
    assert type(result) is type(tree)
    same(fpar.tree_leaves(result), [2 * x for x in fpar.tree_leaves(tree)])
    return result


class ReadOnly(Mapping):
    def __init__(self, items, unit="m"):
        self._keys, self._values, self.unit = tuple(items), tuple(items.values()), unit

    def __getitem__(self, key):
        return dict(zip(self._keys, self._values))[key]

    def __iter__(self):
        return iter(self._keys)

    def __len__(self):
        return len(self._keys)


class Named(collections.UserDict):
    def __init__(self, unit, items):
        self.unit = unit
        super().__init__(items)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Defaults(collections.defaultdict):
    pass


MAPPINGS = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": lambda items: collections.defaultdict(list, items),
    "defaultdict subclass": lambda items: Defaults(list, items),
    "UserDict": collections.UserDict,
    "ChainMap": lambda items: collections.ChainMap({}, items),
    "proxy": types.MappingProxyType,
    "read-only": lambda items: ReadOnly(items, unit="km"),
    "own constructor": lambda items: Named("km", items),
    "attributes": lambda items: Attributes(**items),
}


@pytest.mark.parametrize("kind", MAPPINGS)
def test_mapping_keeps_its_type_order_and_settings(kind):
    items = {"z": randn(7, 2), "a": randn(7), "names": list("abcdefg")}
    mapping = MAPPINGS[kind](dict(items))
    settings = lambda m: (list(m), getattr(m, "unit", None), getattr(m, "default_factory", None))

    def check(shard):
        assert settings(shard) == settings(mapping)
        assert len(shard["z"]) == len(shard["names"]) < 7

    got = echo(mapping, check)
    assert settings(got) == settings(mapping)
    assert got["names"] == list("abcdefg")
    assert all(mapping[key] is value for key, value in items.items())


def test_mapping_that_cannot_be_rebuilt_says_so():
    class Fixed(ReadOnly):
        def __init__(self):
            super().__init__({"x": randn(7)})

    assert not isinstance(Fixed(), MutableMapping)
    with pytest.raises(TypeError, match=r"cannot rebuild a Fixed.*pytree"):
        fpar.scatter(Fixed(), CPUS)


@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_dataclass_is_rebuilt_without_running_post_init_again(frozen, slots):
    @dataclasses.dataclass(frozen=frozen, slots=slots)
    class Example:
        x: Any
        more: Any
        first: Any = dataclasses.field(init=False)
        tag: str = dataclasses.field(default="train", kw_only=True)

        def __post_init__(self):
            object.__setattr__(self, "x", self.x + 1)
            object.__setattr__(self, "first", self.x[:, 0])

    got = echo(Example(randn(7, 2), collections.UserDict(y=randn(7)), tag="val"))
    assert (type(got.more), got.tag) == (collections.UserDict, "val")


def test_dataclass_forgets_what_it_cached_for_the_whole_batch():
    @dataclasses.dataclass
    class Example:
        x: Any
        rows = functools.cached_property(lambda self: len(self.x))

    example = Example(randn(7))
    assert example.rows == 7
    assert [shard.rows for shard in fpar.scatter(example, CPUS)] == [3, 2, 2]


def test_deque_keeps_its_limit():
    assert echo(collections.deque([randn(7), randn(7, 2)], maxlen=4)).maxlen == 4


def test_registered_class_is_opened_as_torch_func_opens_it():
    class Scaled:
        def __init__(self, x, scale):
            self.x, self.scale = x, scale

    _pytree.register_pytree_node(
        Scaled, lambda node: ([node.x], node.scale), lambda values, scale: Scaled(*values, scale)
    )
    assert echo(Scaled(randn(7), 3)).scale == 3
    with pytest.raises(ValueError, match="Scaled of 0 in lane 0, but a Scaled of 1 in lane 1"):
        fpar.spmd(lambda x: Scaled(x, fpar.axis_index()), devices=CPUS)(randn(7))


@pytest.mark.parametrize("build", [dict, Batch, dataclasses.make_dataclass("Pair", "xy")])
def test_a_dict_prefix_names_some_fields_and_the_rest_keep_the_default(build):
    x, y = randn(7, 2), randn(5)
    shards = fpar.scatter(build(x=x, y=y), CPUS, dim={"y": None})
    same(fpar.tree_leaves(shards[1]), [x[3:5], y])
    same(fpar.tree_leaves(fpar.gather(shards, dim={"y": None})), [x, y])


def test_a_prefix_names_the_fields_of_torchs_own_results():
    x = randn(6, 2)
    got = fpar.spmd(lambda x: x.max(0), devices=CPUS, out_dims={"values": "max"})(x)
    same(got.values, x.amax(0))


def test_default_collate_needs_no_options():
    samples = [{"x": randn(2), "id": i, "texts": [f"q{i}", f"a{i}"]} for i in range(7)]
    collate = torch.utils.data.default_collate
    shard, want = fpar.scatter(collate(samples), CPUS)[1], collate(samples[3:5])
    assert shard.pop("texts") == want.pop("texts")
    same(shard, want)


def test_batch_encoding_is_split_and_describes_no_other_rows():
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    encodings = words.encode_batch(list("abababa"))
    batch = transformers.BatchEncoding({"input_ids": [e.ids for e in encodings]}, encodings, "pt")

    def check(shard):
        assert len(shard.input_ids) < 7 and shard.encodings is None

    echo(batch, check)
    assert len(batch.encodings) == len(batch.input_ids) == 7


def test_model_output_is_joined_field_by_field():
    output = pytest.importorskip("transformers.modeling_outputs").CausalLMOutput
    x, fn = randn(7, 2), lambda _, x: output(loss=x.mean(), logits=x, hidden_states=(x, -x))
    got = fpar.data_parallel(fn, (), x, CPUS, out_dims={"loss": "mean"})
    assert (type(got), got.attentions) == (output, None)
    same((got.loss, got.logits, got[2]), (x.mean(), x, (x, -x)))
    echo(output(logits=x))


@pytest.fixture
def td():
    return pytest.importorskip("tensordict")


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("dim", [0, 1])
def test_tensordict_keeps_its_batch_size_names_and_device(td, dim, device):
    inner = td.TensorDict({"y": randn(7, 7, 7, 2)}, [7, 7, 7])
    fields = {"x": randn(7, 7, 7), "inner": inner, "empty": td.TensorDict({}, [7, 7])}
    batch = td.TensorDict(fields, [7, 7], device=device, names=["env", "time"]).lock_()
    facts = lambda t: (
        t.batch_size,
        t["inner"].batch_size,
        t["empty"].batch_size,
        t.device,
        t.names,
    )
    for got, want in zip(fpar.scatter(batch, CPUS, dim=dim), batch.split([3, 2, 2], dim)):
        assert facts(got) == facts(want) and (got == want).all()
    assert facts(echo(batch, in_dims=dim, out_dims=dim)) == facts(batch)


def test_tensordict_of_square_leaves_gains_no_batch_dimension(td):
    shards = fpar.scatter(td.TensorDict({"x": randn(7, 7)}, [7]), CPUS)
    assert [shard.batch_size for shard in shards] == [(3,), (2,), (2,)]


@pytest.mark.parametrize("rows", [2, 7])
def test_tensordict_splits_its_strings(td, rows):
    names = list("abcdefg")[:rows]
    batch = td.TensorDict({"x": randn(rows), "names": td.NonTensorStack(*names)}, [rows])
    batch["tag"] = "val"
    shards = fpar.scatter(batch, CPUS)
    assert shards[1].get("names").tolist() == (["d", "e"] if rows == 7 else ["b"])
    got = fpar.gather(shards)
    assert (got.get("names").tolist(), got["tag"], got.batch_size) == (names, "val", (rows,))


def test_lazy_stack_is_split_between_its_rows(td):
    stack = td.lazy_stack([td.TensorDict({"x": randn(7)}) for _ in range(7)])
    same([shard["x"] for shard in fpar.scatter(stack, CPUS)], stack["x"].split([3, 2, 2]))


def test_tensorclass_keeps_its_class(td):
    @td.tensorclass
    class Example:
        x: torch.Tensor
        tag: str
        missing: torch.Tensor = None

    got = echo(Example(randn(7, 2), "val", batch_size=[7]))
    assert (got.batch_size, got.tag, got.missing) == ((7,), "val", None)


def test_pmap_removes_and_restores_a_tensordicts_dimension(td):
    batch = td.TensorDict({"x": randn(3, 4, 2)}, [3, 4])
    got, size = fpar.pmap(lambda t: (t, t.batch_size), devices=CPUS, out_dims=(0, None))(batch)
    assert (size, got.batch_size) == ((4,), (3, 4))


def test_tensordict_may_be_the_params(td):
    params, x = td.TensorDict({"layer": {"w": randn(2)}}), randn(7, 2)
    grads, _ = fpar.grad_and_value(lambda p, x: (x @ p["layer", "w"]).mean(), devices=CPUS)(
        params, x
    )
    same(grads["layer", "w"], x.mean(0))
