"""Notice when lanes change a Module that they share, as `model.eval()` inside the function does."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Hashable

from fpar._alerts import state_error
from fpar._torch.modules.settings import ModuleSettings


@dataclasses.dataclass
class _Calls:
    """The calls of one Module."""

    latest: ModuleSettings
    lanes: set[int] = dataclasses.field(default_factory=set)
    differences: dict[Hashable, str] = dataclasses.field(default_factory=dict)  # By attribute.


class Races:
    """The plain attributes that each call of a Module saw.

    `assigned` has the attributes that `forward` has set, as pairs of a Module's id and a name.
    """

    def __init__(self) -> None:
        self._calls: dict[int, _Calls] = {}  # By the id of the Module that was called.

    def note(self, lane: int, settings: ModuleSettings, assigned: Container[Hashable]) -> None:
        calls = self._calls.setdefault(id(settings.root), _Calls(settings))
        calls.lanes.add(lane)
        before, calls.latest = calls.latest, settings
        if not settings.is_identical_to(before):
            for key, difference in before.differences(settings, assigned):
                calls.differences.setdefault(key, difference)

    def check(self, caller: str, assigned: Container[Hashable]) -> None:
        """Raise if calls from several lanes saw different values, unless `forward` set them."""
        for calls in self._calls.values():
            for key, difference in calls.differences.items():
                if len(calls.lanes) > 1 and key not in assigned:
                    raise state_error(
                        f"{caller}: {difference}. The lanes share that Module, so changing it "
                        "inside fn is a race, and it may have been left in either state. Change it "
                        "outside fn, or use fpar.functional(model, lambda m, x: ...), where m is "
                        "a private replica that may be changed freely."
                    )
