"""`Mesh` and `Dims` as values, and the errors for bad ones."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fpar
from fpar import Dims, Mesh
from tests.helpers import randn, same
from tests.pages import ROOT

SIX = fpar.devices("cpu", 6)
MESH = Mesh(SIX, data=2, model=3)
X = torch.arange(20.0).view(5, 4)


def test_a_mesh_is_a_sequence_of_devices_that_compares_by_value():
    mesh = Mesh(["cpu"] * 6, data=-1, model=3)
    assert tuple(mesh) == SIX and len(mesh) == 6 and mesh[1:3] == SIX[1:3]
    assert list(mesh.shape.items()) == [("data", 2), ("model", 3)]
    mesh.shape["data"] = 5
    assert mesh == MESH and len({mesh, MESH, Mesh(MESH, data=2, model=3)}) == 1
    for other in SIX, Mesh(SIX, model=3, data=2), Mesh(SIX, a=2, model=3), Mesh(SIX, data=6):
        assert mesh != other


def test_dims_compare_by_value():
    assert len({Dims(a=0, b="sum"), Dims(b="sum", a=0), Dims(a=0), Dims(a=1)}) == 3
    assert repr(Dims(a=0, b="sum")) == "Dims(a=0, b='sum')"
    assert pickle.loads(pickle.dumps(Dims(a=0))) == Dims(a=0)


def stored_shards():
    tree, dims = {"w": X, "b": X[0]}, {"w": Dims(data=0, model=1), "b": None}
    return fpar.scatter(tree, MESH, dim=dims)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "through",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda shards: fpar.tree_map(torch.clone, shards),
        lambda shards: fpar.Shards(list(shards), saved_and_loaded(MESH), like=shards),
        lambda _: torch.load(ROOT / "tests/stored/shards-3.pt"),
    ],
)
def test_shards_keep_their_mesh_and_their_layout(through):
    shards = through(stored_shards())
    assert shards.devices == MESH
    same(fpar.gather(shards), {"w": X, "b": X[0]})


def test_shards_with_no_layout_keep_their_mesh():
    shards = saved_and_loaded(fpar.parallel_apply(torch.clone, fpar.scatter(X, MESH)))
    assert shards.devices == MESH
    same(fpar.gather(shards), X)


def test_a_named_axis_of_a_list_may_be_used_in_dims():
    same(fpar.spmd(torch.sin, "i", devices=SIX, in_dims=Dims(i=1), out_dims=Dims(i=1))(X), X.sin())


def in_lanes(fn, devices=MESH):
    return fpar.parallel_apply(fn, devices=devices)


def reentrant_dropout(w, x):
    return checkpoint(torch.dropout, x * w, 0.5, True, use_reentrant=True)


def synchronised(x):
    with fpar.sync_batch_norm():
        return torch.nn.functional.batch_norm(x, None, None, training=True)


def whole_softmax(_, x):
    with fpar.whole_batch(torch.nn.Softmax):
        return torch.nn.Softmax(0)(x)


def test_a_loss_that_was_already_summed_along_a_batch_axis_gets_a_warning():
    options = {"devices": MESH, "in_dims": Dims(data=0, model=1), "reduction": "sum"}
    with pytest.warns(UserWarning, match="along the axis 'model' returned the same loss"):
        fpar.grad_and_value(lambda w, x: fpar.psum(w * x.sum(), "model"), **options)(randn(), X)


BAD = {
    "no axes": (lambda: Mesh(SIX), TypeError, "name at least one axis"),
    "product": (
        lambda: Mesh(SIX, a=2, b=2),
        ValueError,
        "a=2, b=2 need 4 devices, but there are 6",
    ),
    "remainder": (lambda: Mesh(SIX, a=4, b=-1), ValueError, "need a multiple of 4 devices"),
    "two free": (lambda: Mesh(SIX, a=-1, b=-1), ValueError, "both 'a' and 'b' are -1"),
    "zero": (lambda: Mesh(SIX, a=0), ValueError, "the axis 'a' is 0. Use a positive int"),
    "float": (lambda: Mesh(SIX, a=6.0), TypeError, "the axis 'a' is 6.0"),
    "device": (lambda: Mesh(["nowhere"], a=1), ValueError, r"Mesh: devices\[0\]"),
    "index": (lambda: MESH["data"], TypeError, "use mesh.shape"),
    "rule": (lambda: Dims(a=(0, 1)), TypeError, r"a is \(0, 1\). Give each axis one int"),
    "word": (lambda: fpar.scatter(X, MESH, dim=Dims(data="sum")), ValueError, "Use an int, or"),
    "mixed": (
        lambda: fpar.scatter([X], MESH, dim=Dims(data="items", model=0)),
        ValueError,
        "cannot be combined",
    ),
    "unknown in": (
        lambda: fpar.scatter({"w": X}, MESH, dim=Dims(modle=0)),
        ValueError,
        r"dim for tree\['w'\] names the axis 'modle', but there is only 'data' and 'model'",
    ),
    "unknown out": (
        lambda: fpar.spmd(pytest.fail, devices=MESH, out_dims={"y": Dims(tp=0)})(X),
        ValueError,
        r"out_dims\['y'\] names the axis 'tp'",
    ),
    "unknown aux": (
        lambda: fpar.grad_and_value(pytest.fail, devices=MESH, aux_dims=Dims(tp=0))(X, X),
        ValueError,
        "aux_dims names the axis 'tp'",
    ),
    "unknown for shards": (
        lambda: fpar.spmd(pytest.fail, in_dims=Dims(tp=0))(fpar.scatter(X, MESH)),
        ValueError,
        r"in_dims for args\[0\] names the axis 'tp'",
    ),
    "no mesh": (
        lambda: fpar.gather(fpar.scatter(X, SIX), dim=Dims(data=0)),
        ValueError,
        r"no named axes.*fpar.Mesh\(devices, data=-1\)",
    ),
    "range": (
        lambda: fpar.scatter({"w": X}, MESH, dim=Dims(model=2)),
        ValueError,
        r"Dims\(model=2\) for tree\['w'\], which has shape \(5, 4\)",
    ),
    "lengths": (
        lambda: fpar.data_parallel(pytest.fail, (), (X, X.T), MESH, in_dims=Dims(model=0)),
        ValueError,
        r"inputs\[1\] has 4 entries split over 'model', but inputs\[0\] has 5",
    ),
    "sizes": (lambda: fpar.scatter(X, MESH, sizes=[1] * 5), ValueError, "for 2 lanes along 'data'"),
    "pmap": (
        lambda: fpar.pmap(pytest.fail, devices=MESH, in_dims=Dims(model=1))(X),
        ValueError,
        r"args\[0\] has 4 entries.* 3 lanes along 'model'",
    ),
    "axis_name": (lambda: fpar.spmd(abs, "i", devices=MESH)(X), ValueError, "Leave axis_name out"),
    "omitted": (lambda: in_lanes(fpar.axis_size), ValueError, "axes 'data' and 'model', so axis_n"),
    "unknown": (lambda: in_lanes(lambda: fpar.psum(1, "x")), ValueError, "'x'.*'data', 'model'"),
    "twice": (lambda: in_lanes(lambda: fpar.psum(1, ("data", "data"))), ValueError, "'data' twice"),
    "like": (
        lambda: fpar.Shards(list(stored_shards()), SIX, like=stored_shards()),
        ValueError,
        "Pass like.devices",
    ),
    "micro_batch": (
        lambda: fpar.grad_and_value(lambda w, x: fpar.psum(w, "data"), devices=MESH, micro_batch=1)(
            randn(), X
        ),
        RuntimeError,
        "cannot be used over 'data': with micro_batch",
    ),
    "whole_batch": (
        lambda: fpar.whole_batch(torch.nn.ReLU, in_dims=Dims(data=0)),
        TypeError,
        "always gathered over the batch axes",
    ),
    "reshaped": (
        lambda: fpar.gather(fpar.tree_map(torch.t, stored_shards())),
        ValueError,
        r"shards\['w'\] no longer has the shape.*Pass dim",
    ),
    "reshaped params": (
        lambda: fpar.grad_and_value(pytest.fail)(fpar.tree_map(torch.sum, stored_shards()), X),
        ValueError,
        r"params\['w'\] was split over the mesh, but it no longer",
    ),
    "beside Shards": (
        lambda: fpar.data_parallel(pytest.fail, (), (fpar.scatter(X, MESH, dim=Dims(model=0)), X)),
        ValueError,
        r"inputs\[1\] would be split along 'data'.*along 'model'",
    ),
    "unclear mean": (
        lambda: fpar.spmd(
            lambda a, b: a.mean(), devices=MESH, in_dims=Dims(model=0), out_dims=Dims(model="mean")
        )(X, X.T),
        ValueError,
        "different proportions",
    ),
    "batch axis": (
        lambda: fpar.spmd(synchronised, devices=MESH, in_dims=Dims(model=0))(X),
        ValueError,
        "Put the batch's axis first",
    ),
    "blocks": (
        lambda: fpar.data_parallel(whole_softmax, (), X, MESH, in_dims=Dims(data=0, model=1)),
        ValueError,
        "the axis 'model' splits another dimension",
    ),
    "reentrant": (
        lambda: fpar.data_parallel(reentrant_dropout, randn().requires_grad_(), X, MESH),
        RuntimeError,
        "use_reentrant=False",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_gets_an_error_that_says_what_to_do(case):
    call, kind, message = BAD[case]
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize(
    ("sizes", "concat_dim", "kind", "message"),
    [
        ([2, 3], 0, ValueError, "there are 3 lanes"),
        ([6, 0, -1], 0, ValueError, "a count from 0 up"),
        ([1, 1, 1], 0, ValueError, r"tree has 5 entries along split_dim=0, but sizes \[1, 1, 1\]"),
        ([1.0, 2, 2], 0, TypeError, "one int for each lane"),
        (None, 1, ValueError, "Make concat_dim the same as split_dim"),
    ],
)
def test_bad_sizes_in_all_to_all(sizes, concat_dim, kind, message):
    def exchange():
        own = sizes or torch.tensor([3, 2, 0]).roll(fpar.axis_index("model"))
        fpar.all_to_all(X, "model", split_dim=0, concat_dim=concat_dim, sizes=own)

    with pytest.raises(kind, match=message):
        in_lanes(exchange)


@pytest.mark.parametrize(
    "through",
    [copy.deepcopy, saved_and_loaded, lambda _: torch.load(ROOT / "tests/stored/shards-4.pt")],
)
def test_sharded_tensors_keep_their_layout(through):
    sharded = through(fpar.shard(fpar.scatter({"w": X}, MESH, dim=Dims(model=1))))
    same(fpar.gather(sharded), {"w": X})
    with torch.no_grad():
        assert set(fpar.parallel_apply(lambda block: len(block["w"]), sharded)) == {len(X)}
    assert "sharded over" in sharded._repr_html_()
