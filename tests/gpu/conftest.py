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


@pytest.fixture(params=["one-lane", "one-card", "all-cards"])
def devices(request, card):
    """One lane, three lanes that share a card, or a lane on each card."""
    if request.param == "all-cards":
        return hardware.several_cards()
    return [card] * (1 if request.param == "one-lane" else 3)
