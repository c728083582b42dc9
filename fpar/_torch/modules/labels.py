"""What a Module's tensor is and what it is called, for merging it and for messages."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

Kind = Literal["buffer", "parameter", "attribute"]
ORIGINAL = "_fpar_original"  # The attribute of a shell's Module that has the id of the user's.
_RUNNING_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})


def original_id(module: nn.Module) -> int:
    """The id of the user's Module, given that or its twin in a shell."""
    return vars(module).get(ORIGINAL, id(module))


class Label(NamedTuple):
    """One place in a Module that holds a tensor."""

    kind: Kind
    owner: nn.Module  # The submodule that holds it.
    prefix: str  # The path from the Module that was called to `owner`.
    key: str

    @property
    def is_norm_statistic(self) -> bool:
        """Whether it is one of the running statistics of torch's norm layers."""
        return isinstance(self.owner, _NormBase) and self.key in _RUNNING_STATISTICS

    @property
    def is_cache(self) -> bool:
        return self.key in self.owner._non_persistent_buffers_set

    def __str__(self) -> str:
        return f"the {self.kind} {self.prefix + self.key!r} (in {type(self.owner).__name__})"


# For statistics that reach `batch_norm` without belonging to a Module.
LOOSE_STATISTIC = Label(
    "buffer", _NormBase(0, affine=False, track_running_stats=False), "", "running_mean"
)
