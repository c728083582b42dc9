"""Hardware faults on demand."""

import contextlib

from .native import library, place_of


@contextlib.contextmanager
def broken_link(source, destination):
    """Make copies from `source` to `destination` arrive as zeros. Either may be the CPU."""
    link = place_of(source), place_of(destination)
    library().sim_break_link(*link, True)
    try:
        yield
    finally:
        library().sim_break_link(*link, False)
