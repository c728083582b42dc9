"""Where a tensor is in a Module, and what it is called in messages."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

# A Module's `__dict__`, or one of the dicts in it: `_parameters`, `_buffers` or `_modules`.
Table = dict[str, Any]
Location = tuple[Table, str]  # One of a replica's tables, and a key in it.
Kind = Literal["buffer", "parameter", "attribute"]

# Each Module in a replica has this attribute, whose value is the id of the user's Module.
ORIGINAL = "_fpar_original"
_RUNNING_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})


def original_id(module: nn.Module) -> int:
    """Return the id of the user's Module, given either that Module or a replica of it."""
    return vars(module).get(ORIGINAL, id(module))


class Label(NamedTuple):
    """Identifies one parameter, buffer or tensor attribute of a Module."""

    kind: Kind
    owner: nn.Module  # The submodule that holds the tensor.
    prefix: str  # The path from the Module that was called to `owner`.
    key: str

    @property
    def is_norm_statistic(self) -> bool:
        """Whether the tensor is one of the running statistics of torch's norm layers."""
        return isinstance(self.owner, _NormBase) and self.key in _RUNNING_STATISTICS

    @property
    def is_cache(self) -> bool:
        """Whether the tensor is a buffer that was registered with `persistent=False`."""
        return self.key in self.owner._non_persistent_buffers_set

    def __str__(self) -> str:
        return f"the {self.kind} {self.prefix + self.key!r} (in {type(self.owner).__name__})"


# The label for running statistics that reach `batch_norm` without belonging to a Module.
LOOSE_STATISTIC = Label(
    "buffer", _NormBase(0, affine=False, track_running_stats=False), "", "running_mean"
)
