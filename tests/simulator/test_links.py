import contextlib
import re

import pytest

from fpar.testing import check_links
from tests import simulator


@pytest.mark.parametrize(
    "broken",
    [
        [("sim:2", "sim:1")],
        [("cpu", "sim:3")],
        [("sim:0", "cpu")],
        [("sim:0", "sim:1"), ("sim:1", "sim:0"), ("sim:3", "sim:2")],
    ],
)
def test_every_broken_link_is_named_and_no_other(broken):
    with contextlib.ExitStack() as stack, pytest.raises(RuntimeError) as raised:
        for link in broken:
            stack.enter_context(simulator.broken_link(*link))
        check_links()
    assert re.findall(r"from (cpu|sim:\d) to (cpu|sim:\d)", str(raised.value)) == broken


def test_only_the_given_devices_are_checked():
    with simulator.checked(), simulator.broken_link("sim:0", "sim:1"), simulator.counted() as used:
        check_links([1, 2, 2])
    assert len({(copy.source, copy.destination) for copy in used.transfers()}) == 6
