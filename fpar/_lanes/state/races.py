"""Notice when lanes change a Module that they share, as `model.eval()` inside the function does."""

from __future__ import annotations

from collections.abc import Container, Hashable

from fpar._alerts import state_error
from fpar._torch.modules.settings import ModuleSettings


class Races:
    """The plain attributes that each call of a Module saw."""

    def __init__(self) -> None:
        # By the id of the Module that was called: the lanes, and the settings that were not alike.
        self._calls: dict[int, tuple[set[int], list[ModuleSettings]]] = {}

    def note(self, lane: int, settings: ModuleSettings) -> None:
        lanes, seen = self._calls.setdefault(id(settings.root), (set(), [settings]))
        lanes.add(lane)
        if not settings.is_identical_to(seen[-1]):
            seen.append(settings)

    def check(self, caller: str, assigned: Container[Hashable]) -> None:
        """Raise if calls from several lanes saw different values, unless `forward` set them."""
        for lanes, (first, *others) in self._calls.values():
            for other in others if len(lanes) > 1 else ():
                if difference := first.difference(other, assigned):
                    raise state_error(
                        f"{caller}: {difference}. The lanes share that Module, so changing it "
                        "inside fn is a race, and it may have been left in either state. Change it "
                        "outside fn, or use fpar.functional(model, lambda m, x: ...), where m is "
                        "a private replica that may be changed freely."
                    )
