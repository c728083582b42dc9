import pytest

from tests.compiling import without_inductor


@pytest.fixture
def graphs():
    """The graphs that have been compiled, by a quick back end."""
    with without_inductor() as compiled:
        yield compiled
