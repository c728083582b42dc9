"""`Shards` of dicts are not a dict, and say so."""

import copy
import pickle

import pytest
import torch

import fpar


@pytest.mark.parametrize("name", ["items", "keys", "values"])
def test_the_methods_of_a_dict_say_that_shards_are_indexed_by_lane(name):
    shards = fpar.scatter({"w": torch.arange(4)}, ["cpu"] * 3)
    for each in shards, copy.deepcopy(shards), pickle.loads(pickle.dumps(shards)):
        assert not hasattr(each, name) and each[0]["w"].tolist() == [0, 1]
        with pytest.raises(AttributeError, match=rf"indexed by lane.*gather\(shards\).{name}\(\)"):
            getattr(each, name)()


@pytest.mark.slow
def test_the_compiler_finds_no_such_method_either():
    shards = fpar.scatter(torch.arange(4), ["cpu"] * 3)
    fn = torch.compile(lambda s: s[0] + hasattr(s, "keys"), backend="eager", fullgraph=True)
    assert fn(shards).tolist() == [0, 1]
