"""Shards as a value: how it displays, and how it is copied and stored."""

import collections
import copy
import dataclasses
import io
import pickle
import re

import numpy as np
import pytest
import torch
from torch.func import functionalize, grad, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import fpar
from fpar import Shards
from tests.display.reading import Page, both
from tests.helpers import CPUS, Batch, same
from tests.pages import ROOT

STORED = ROOT / "tests/stored"


def each(value):
    return Shards([value] * 3, CPUS)


def test_one_tensor_takes_one_line():
    assert repr(fpar.scatter(torch.ones(7, 4), CPUS)) == "Shards(float32[3|2|2, 4], on 3 × cpu)"


def test_tree_shows_each_leafs_path_dtype_and_shape():
    batch = Batch(torch.ones(7, 4), {"label": torch.arange(7), "text": ["cat"] * 7, "scale": 2})
    assert repr(fpar.scatter(batch, CPUS)).splitlines() == [
        "Shards of Batch on 3 × cpu, 168 B",
        "  .x           float32[3|2|2, 4]",
        "  .y['label']  int64[3|2|2]",
        "  .y['text']   list[3|2|2]        'cat', …",
        "  .y['scale']  2",
    ]
    text = Page(fpar.scatter(batch, CPUS)).text
    assert re.search(r"Batch.*\.x.*float32\[3\|2\|2, 4\].*\.y.*dict.*\['label'\].*int64", text)


def test_bar_shows_which_lane_holds_how_much():
    page = Page(fpar.scatter(torch.ones(10, 25), CPUS, sizes=[5, 3, 2]))
    widths = {a["title"]: a["style"].split(";")[0] for a in page.attributes if a.get("title")}
    assert widths == {
        "lane 0 (cpu): 500 B": "width:50.000%",
        "lane 1 (cpu): 300 B": "width:30.000%",
        "lane 2 (cpu): 200 B": "width:20.000%",
    }


def test_tied_tensor_counts_once():
    weight = torch.ones(25)
    assert "300 B" in repr(each({"embedding": weight, "head": weight}))


def test_text_keeps_the_colour_of_the_page():
    source = Page(each({"x": torch.ones(2)})).source
    assert set(re.findall(r"[;\"]color:(\w+)", source)) == {"inherit"}


def test_keys_strings_and_type_names_stay_text():
    markup = '"><img src=x>&amp;'
    record = dataclasses.make_dataclass("Record", ["field"])
    record.__name__ = "<script>"
    odd = record(torch.ones(1))
    setattr(odd, markup, type("<i>", (), {})())
    page = Page(each({markup: markup, "list": [markup], "odd": odd}))
    assert page.tags <= {"div", "span", "b", "code", "table", "tr", "td"}
    assert page.text.count(markup) == 4
    assert "<script>" in page.text and "<<i>>" in page.text
    assert "<script>" in Page(each(odd)).text


def _cycle():
    tree = {"x": torch.ones(2)}
    tree["self"] = [tree]
    return each(tree)


def _cycle_through_shards():
    shards = each([torch.ones(1)])
    shards[0].append(shards)
    return shards


def _nested(depth, width):
    tree = torch.ones(1)
    for _ in range(depth):
        tree = [tree] * width
    return each(tree)


class Broken(collections.UserDict):
    def __iter__(self):
        raise RuntimeError("cannot be opened")

    def __repr__(self):
        raise RuntimeError("cannot be shown")


AWKWARD = {
    "3,000 leaves": (
        lambda: each({f"layer{i}": torch.ones(2) for i in range(3000)}),
        r"72 kB.*… and 2,98\d more leaves",
    ),
    "1,024 lanes": (
        lambda: fpar.scatter({"x": torch.ones(1500, 2)}, fpar.devices("cpu", 1024)),
        r"1,024 × cpu.*float32\[1\.\.2, 2\]",
    ),
    "1,024 unlike lanes": (
        lambda: Shards([{i: "x" * i} for i in range(1024)], ["cpu"] * 1024),
        r"… and 1,0\d\d more leaves",
    ),
    "many cards": (
        lambda: Shards([torch.ones(1)] * 64, [f"cuda:{i}" for i in range(64)]),
        r"64 lanes \(cuda:0 … cuda:63\)",
    ),
    "cycle": (_cycle, "<dict that contains itself>"),
    "cycle through Shards": (_cycle_through_shards, "<list that contains itself>"),
    "too deep": (lambda: _nested(5000, 1), "at least 0 B.*<list>"),
    "2**60 leaves": (lambda: _nested(60, 2), "and at least"),
    "huge string": (lambda: each({"k" * 10**6: "v" * 10**7}), "k…k.*v…v"),
    "huge int": (lambda: each(10**10_000), "int of 33,220 bits"),
    "long list": (lambda: each(list(range(10**5))), r"list\[100000\]"),
    "nested Shards": (lambda: each(fpar.scatter(torch.ones(4), CPUS)), r"\[2\].*float32\[1\]"),
    "unlike lanes": (lambda: Shards([torch.ones(2), None, "a"], CPUS), r"\[2\] \| None \| 'a'"),
    "missing key": (lambda: Shards([{"a": 1}, {"a": 2, "b": 3}, {}], CPUS), r"– \| 3 \| –"),
    "empty": (lambda: each({"d": {}, "l": [], "t": torch.ones(0)}), r"{}.*list\[0\].*32\[0\]"),
    "broken": (lambda: each([Broken(), torch.ones(1)]), "<Broken>"),
    "Module": (lambda: each({"model": torch.nn.Linear(4, 5)}), "300 B.*<Linear>"),
    "NumPy": (lambda: each(np.ones((2, 3))), r"float64\[2, 3\].*NumPy"),
    "meta": (lambda: each(torch.ones(2, device="meta")), "on meta"),
    "coo": (lambda: each([torch.eye(100).to_sparse()]), "6 kB.*sparse_coo"),
    "csr": (lambda: each([torch.eye(100).to_sparse_csr()]), "6.02 kB.*sparse_csr"),
    "csc": (lambda: each([torch.eye(100).to_sparse_csc()]), "6.02 kB.*sparse_csc"),
    "jagged": (
        lambda: each(torch.nested.nested_tensor([torch.ones(2)] * 2, layout=torch.jagged)),
        r"float32\[2, …\]",
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_values_give_a_small_true_display(case):
    make, expected = AWKWARD[case]
    shards = make()
    text, page = repr(shards), Page(shards)
    assert re.search(expected, text, re.DOTALL) and re.search(expected, page.text, re.DOTALL)
    assert len(text) < 2000 and len(page.source) < 25_000


def test_display_reads_no_tensor():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    @dataclasses.dataclass(frozen=True)
    class Key:
        tensor: torch.Tensor

    seen, weight = [], torch.ones(3)
    shards = each({weight: torch.tensor(1.0), Key(weight): [weight], "set": {weight}})
    with Spy():
        text, _ = both(shards)
    assert seen == [] and "[<Tensor>]" in text


@pytest.mark.parametrize(
    "transform", [grad, vmap, functionalize, lambda f: lambda x: jvp(f, (x,), (x,))]
)
def test_display_works_under_transforms(transform):
    shown = []

    def f(x):
        shown.extend(both(fpar.scatter(x, CPUS)))
        return x.sum()

    transform(f)(torch.ones(4, 4))
    assert len(shown) == 2 and all("float32[2|1|1" in text for text in shown)


def test_shards_cannot_be_changed():
    values, devices = [1, 2], ["cpu", "cpu"]
    shards = Shards(values, devices)
    values[0], devices[0] = 5, "meta"
    with pytest.raises(TypeError):
        shards[0] = 5
    with pytest.raises(TypeError):
        del shards[0]
    with pytest.raises(TypeError):
        shards.devices[0] = "meta"
    for name in "devices", "other":
        with pytest.raises(AttributeError):
            setattr(shards, name, ())
    assert list(shards) == [1, 2] and shards.devices == CPUS[:2]


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def _example():
    def tree(lane):
        weight = torch.arange(3.0 - lane)
        return {"w": weight, "tied": weight, "step": lane, "names": ["a", "b"]}

    return Shards(map(tree, range(3)), CPUS)


def _check_example(shards):
    assert type(shards) is Shards and shards.devices == CPUS
    for ours, theirs in zip(shards, _example(), strict=True):
        assert ours["tied"] is ours["w"]
        assert {**ours, "w": 0, "tied": 0} == {**theirs, "w": 0, "tied": 0}
    same(fpar.gather(Shards([x["w"] for x in shards], CPUS)), torch.tensor([0.0, 1, 2, 0, 1, 0]))


@pytest.mark.parametrize(
    "again", [copy.deepcopy, reloaded, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copy_is_equal_and_independent(again):
    shards = _example()
    copied = again({"state": shards})["state"]
    shards[0]["w"].add_(1)
    _check_example(copied)


def test_shallow_copy_shares_the_entries():
    shards = _example()
    assert copy.copy(shards)[1] is shards[1]


def test_pickle_takes_a_cycle():
    copied = pickle.loads(pickle.dumps(_cycle()))
    assert copied[0]["self"][0] is copied[0]


def test_map_location_moves_the_devices_with_the_tensors():
    shards = Shards([torch.ones(1), {"step": 1}, [torch.ones(1)]], CPUS)
    loaded = reloaded(shards, map_location="meta")
    assert loaded[0].is_meta and [d.type for d in loaded.devices] == ["meta", "cpu", "meta"]


def test_lane_keeps_its_device_when_its_tensors_were_never_there():
    shards = Shards([torch.tensor(7)], ["cuda:3"])
    assert reloaded(shards).devices == (torch.device("cuda:3"),)


def test_file_from_the_first_release_opens():
    """Never write this file again: add another beside it when the format grows."""
    _check_example(torch.load(STORED / "shards-0.1.pt"))
