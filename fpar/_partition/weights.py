"""How much each lane's mean counts in the mean of the whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fpar._comm.moves import Moves
from fpar._devices import streams
from fpar._torch import transforms
from fpar._trees.leaves import is_number


def check_weight(weight: Any, caller: str) -> None:
    if weight is not None and not callable(weight):
        raise TypeError(
            f"{caller}: weight must be a function from a shard to a number, such as its count of "
            f"tokens, not a {type(weight).__name__}."
        )


def weigh(moves: Moves, weights: Mapping[int, Sequence[Callable[[], Any]]]) -> list[list[float]]:
    """Call each lane's functions on that lane's stream, and return the weights of all lanes."""
    pending = {}
    for lane, place in moves.places.items():  # Start them all before waiting for any.
        with streams.on(place):
            pending[lane] = [weight() for weight in weights[lane]]
    values = {}
    for lane, place in moves.places.items():
        with streams.on(place):
            values[lane] = [as_weight(value, moves.caller, lane) for value in pending[lane]]
    return moves.gather_objects(values, "weights")


def as_weight(value: Any, caller: str, lane: int) -> float:
    """What a weight function returned, as a float that has been checked."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(
                f"{caller}: the weight in lane {lane} has shape {tuple(value.shape)}, but must be "
                "one number. Sum it."
            )
        if transforms.is_batched(value) or transforms.is_differentiated(value):
            raise ValueError(
                f"{caller}: the weight in lane {lane} is being differentiated or mapped by vmap, "
                'but must be a constant. Detach it, or take the "sum" of both and divide.'
            )
    elif not is_number(value):
        raise TypeError(f"{caller}: the weight in lane {lane} is {value!r:.60}, not a number.")
    number = float(value)
    if not 0 <= number < math.inf:
        raise ValueError(
            f"{caller}: the weight in lane {lane} is {number}, but must be finite and not negative."
        )
    return number


def normalized_weights(*candidates: Sequence[float] | None) -> list[float]:
    """The first of the lists that is not all zero, scaled to add up to 1."""
    weights = next(weights for weights in candidates if weights and any(weights))
    whole = sum(weights)
    return [weight / whole for weight in weights]
