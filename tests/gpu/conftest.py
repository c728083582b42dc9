"""The arrangements of lanes. Without an accelerator, nothing in this folder is collected."""

import pytest
import torch

import fpar
from tests.gpu import hardware


def pytest_ignore_collect():
    return None if torch.accelerator.is_available() else True


@pytest.fixture(autouse=True)
def _no_races():
    with hardware.race_check():
        yield


@pytest.fixture
def card():
    return fpar.devices()[0]


def _options(arrangement, card):
    if arrangement == "beside-idle":
        # The card's generator is lent to its lane, as it is with a lane on each of several cards.
        return {"devices": [card, "cpu"], "sizes": lambda rows: (rows, 0)}
    if arrangement == "all-cards":
        return {"devices": hardware.several_cards()}
    return {"devices": [card] * (1 if arrangement == "one-lane" else 3)}


@pytest.fixture(params=["one-lane", "one-card", "all-cards"])
def devices(request, card):
    """One lane, three lanes that share a card, or a lane on each card."""
    return _options(request.param, card)["devices"]


@pytest.fixture(params=["one-lane", "beside-idle", "one-card", "all-cards"])
def lanes(request, card):
    """The options of a call, for each way in which a lane can get its random numbers."""
    return _options(request.param, card)


@pytest.fixture(params=["one-lane", "beside-idle", "all-cards"])
def unshared_lanes(request, card):
    """Those of `lanes` in which no two lanes share a card."""
    return _options(request.param, card)
