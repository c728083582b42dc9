"""How much memory a tensor's elements take, found without asking its device."""

from __future__ import annotations

import torch
from torch import Tensor

_BY_ROW = torch.sparse_csr, torch.sparse_bsr
_BY_COLUMN = torch.sparse_csc, torch.sparse_bsc


def bytes_held(tensor: Tensor) -> int:
    parts = [tensor]
    if tensor.layout is torch.sparse_coo:
        # The public accessors need a coalesced tensor, and coalescing waits for the device.
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in _BY_ROW:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in _BY_COLUMN:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return sum(int(part.numel()) * part.element_size() for part in parts)
