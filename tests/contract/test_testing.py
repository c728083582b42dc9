"""`assert_matches_one_device` works on every kind of lane."""

import copy

import pytest
from torch import nn

import fpar
from tests.helpers import randn, same


@pytest.mark.eager_only  # The checker has no option to compile.
def test_batch_norm_is_found_and_its_statistics_are_left_alone(lanes):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).double()
    before = copy.deepcopy(model.state_dict())
    args = fpar.functional(model), *lanes.put((dict(model.named_parameters()), randn(8, 2)))
    with pytest.raises(AssertionError, match="sync_batch_norm"):
        fpar.testing.assert_matches_one_device(*args, **lanes.options)
    same(model.state_dict(), before)
    model.eval()
    fpar.testing.assert_matches_one_device(*args, **lanes.options)
