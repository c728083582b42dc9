"""Detect that lanes changed a Module which they share, as `model.eval()` in the function does."""

from __future__ import annotations

from collections.abc import Container, Hashable

from fpar._alerts import state_error
from fpar._torch.modules.settings import ModuleSettings


class Races:
    """Compares the plain attributes that each call of a Module saw with those of the call before.

    In both methods, `assigned` has the attributes that `forward` itself has set, which are expected
    to change. Each is a pair of a Module's id and a name.
    """

    def __init__(self) -> None:
        # All three are keyed by the id of the Module that was called.
        self._latest: dict[int, ModuleSettings] = {}
        self._lanes: dict[int, set[int]] = {}
        self._differences: dict[int, dict[Hashable, str]] = {}  # A description for each attribute.

    def note(self, lane: int, settings: ModuleSettings, assigned: Container[Hashable]) -> None:
        """Record that a lane is calling a Module which has these settings."""
        module = id(settings.root)
        before, self._latest[module] = self._latest.get(module), settings
        self._lanes.setdefault(module, set()).add(lane)
        if before is not None and not settings.is_identical_to(before):
            differences = self._differences.setdefault(module, {})
            for key, difference in before.differences(settings, assigned):
                differences.setdefault(key, difference)

    def check(self, caller: str, assigned: Container[Hashable]) -> None:
        """Raise if several lanes called a Module, and its calls saw different values."""
        for module, differences in self._differences.items():
            for key, difference in differences.items():
                if len(self._lanes[module]) > 1 and key not in assigned:
                    raise state_error(
                        f"{caller}: {difference}. The lanes share that Module, so changing it "
                        "inside fn is a race, and it may have been left in either state. Change it "
                        "outside fn, or use fpar.functional(model, lambda m, x: ...), where m is "
                        "a private replica that may be changed freely."
                    )
