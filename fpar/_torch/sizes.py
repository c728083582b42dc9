"""The parts and the size of a tensor's data, found without waiting for its device."""

from __future__ import annotations

import torch
from torch import Tensor

_BY_ROW = torch.sparse_csr, torch.sparse_bsr
_BY_COLUMN = torch.sparse_csc, torch.sparse_bsc


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """Return a sparse tensor's index tensors followed by its values, or [] for other tensors."""
    if tensor.layout is torch.sparse_coo:
        # The public accessors need a coalesced tensor, and coalescing waits for the device.
        return [tensor._indices(), tensor._values()]
    if tensor.layout in _BY_ROW:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in _BY_COLUMN:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def bytes_held(tensor: Tensor) -> int:
    """Return the size in bytes of the tensor's elements, including a sparse tensor's indices."""
    return sum(int(part.numel()) * part.element_size() for part in sparse_parts(tensor) or [tensor])
