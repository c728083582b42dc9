import torch

import fpar
from fpar import Dims
from tests.display.reading import Page, both
from tests.pages import ROOT

MESH = fpar.Mesh(["cpu"] * 6, data=2, model=3)


def cells(value):
    return [texts for texts, _ in Page(value).rows]


def test_a_mesh_is_a_grid_of_its_lanes():
    assert cells(MESH) == [
        ["model=0", "model=1", "model=2"],
        ["data=0", "lane 0: cpu", "lane 1: cpu", "lane 2: cpu"],
        ["data=1", "lane 3: cpu", "lane 4: cpu", "lane 5: cpu"],
    ]
    assert repr(MESH).splitlines()[0] == "Mesh(data=2, model=3)"
    assert repr(MESH).splitlines()[-1] == "  data=1  lane 3: cpu  lane 4: cpu  lane 5: cpu"


def test_shards_print_as_the_docs_show():
    shards = fpar.scatter(torch.zeros(9, 4), MESH, dim=Dims(data=0, model=1))
    assert f"```text\n{shards}\n```" in (ROOT / "docs/meshes.md").read_text(encoding="utf-8")


def test_each_leaf_shows_its_blocks():
    tree = {"w": torch.zeros(7, 2), "v": torch.zeros(7, 2), "b": torch.zeros(2), "l": [1, 2, 3, 4]}
    both_axes = Dims(data=0, model=0)
    dims = {"w": both_axes, "v": both_axes, "b": None, "l": Dims(model="items")}
    shards = fpar.scatter(tree, MESH, dim=dims)
    for text in both(shards):
        assert "['w'], ['v']: Dims(data=0, model=0)" in text and "lane 4: [5:6, :]" in text
        assert "['b']: whole in every lane" in text and "lane 5: [3:4]" in text


def test_a_leaf_that_has_lost_its_layout_shows_no_blocks():
    shards = fpar.tree_map(torch.sum, fpar.scatter(torch.zeros(7), MESH))
    for text in both(shards):
        assert "data=2, model=3" in text and "[0:4]" not in text


def test_a_large_mesh_and_many_layouts_stay_short():
    mesh = fpar.Mesh(["cpu"] * 1024, a=4, b=8, c=32)
    shards = fpar.scatter([torch.zeros(n) for n in range(1, 20)], MESH, dim=Dims(model=0))
    assert len(repr(mesh).splitlines()) < 20 and "a=1, b=7" in repr(mesh)
    assert "and 15 more layouts" in repr(shards) and "and 11 more layouts" in Page(shards).text


def test_names_stay_text():
    name = "<img src=x>"
    mesh = fpar.Mesh(["cpu"] * 4, **{name: 2, "b": 2})
    for value in mesh, fpar.scatter({name: torch.zeros(3)}, mesh, dim=Dims(**{name: 0})):
        assert "img" not in Page(value).tags and name in Page(value).text


def test_a_trace_names_the_axis_of_each_collective():
    with fpar.trace() as trace:
        fpar.parallel_apply(
            lambda: fpar.pmax(fpar.psum(1, "model"), ("data", "model")), devices=MESH
        )
    for text in both(trace):
        assert "psum over 'model'" in text and "pmax over 'data' and 'model'" in text
