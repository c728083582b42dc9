"""The checker on cards."""

import pytest
import torch

import fpar


def test_checker_finds_dropout_and_leaves_the_cards_generators_as_they_were():
    cards = ["sim:1", "sim:0", "sim:2"]
    states = lambda: [torch.get_device_module("sim").get_rng_state(i).tolist() for i in range(3)]
    w, x, before = torch.ones((), device=cards[0]), torch.ones(9, 4, device=cards[0]), states()
    with pytest.raises(AssertionError, match="draws random numbers"):
        fpar.testing.assert_matches_one_device(
            lambda w, x: torch.dropout(w * x, 0.5, True), w, x, cards
        )
    assert states() == before
