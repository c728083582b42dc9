"""The record of one of the caller's tensors, and of the lanes' copies of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor

from fpar._devices.streams import Place
from fpar._torch.modules.labels import Label
from fpar._torch.transforms import versions

# One kind of problem. Given the names of some tensors, it returns what is wrong with them.
Rule = Callable[[str], str]


@dataclasses.dataclass
class Entry:
    """One tensor of the caller's and the lanes' copies, all outside any transform's wrappers.

    Attributes:
        label: Where the tensor is in the Module.
        target: The caller's tensor, which receives the merged value.
        before: The value from before the call. It is the target itself, unless a lane may write
            directly to the target, in which case it is a snapshot.
        place: The device and stream on which `before` is ready.
        copies: Each lane's copy.
        versions: The version of each copy when it was made, or None if it is known to be written.
        assigned: The tensor that each lane last assigned in place of its copy, detached and as is.
        replaced: Whether the target is a parameter that a lane replaced with a new one.
        compare_only: Whether the lanes have made the update themselves, so none is written.
        if_different: What to report if the copies differ, in place of the default for the label.
    """

    label: Label
    target: Tensor
    before: Tensor
    place: Place
    copies: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    versions: dict[int, int | None] = dataclasses.field(default_factory=dict)
    assigned: dict[int, Sequence[Tensor]] = dataclasses.field(default_factory=dict)
    replaced: bool = False
    compare_only: bool = False
    if_different: Rule | None = None

    def written(self) -> bool:
        """Return whether a copy is known to have been written.

        This misses writes through `.data` and by fused kernels, which do not change the version.
        """
        return versions(list(self.copies.values())) != list(self.versions.values())
