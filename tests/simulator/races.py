"""Ask the race checker what it has found."""

import contextlib

from .native import library


class StreamRace(AssertionError):
    """A wait or a `record_stream` is missing."""


def reports():
    """Return and clear the races found so far, one line for each."""
    return library().sim_take_reports().decode().splitlines()


def synchronize_all():
    """Wait for every stream of every device. It is not counted and creates no context."""
    library().sim_synchronize_all()


@contextlib.contextmanager
def checked():
    """Raise `StreamRace` if the block's work could have run out of order."""
    synchronize_all()
    reports()
    yield
    synchronize_all()
    if found := reports():
        raise StreamRace("\n".join(found))
