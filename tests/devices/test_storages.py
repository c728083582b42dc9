"""`record_stream` needs every storage behind a tensor. The simulator has no sparse kinds."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from fpar._devices.packing import group_for_transfer
from fpar._torch.memory import blocks, is_ordinary
from tests.helpers import Tagged


class Wrapper(torch.Tensor):
    """A subclass that does not tell torch what it holds."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def kinds():
    eye, z = torch.eye(2), torch.ones(2, dtype=torch.cfloat)
    coo, csr, csc = eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_csc()
    offsets = torch.tensor([0, 1, 2])
    return {
        "coo": (coo, [coo.indices(), coo.values()]),
        "csr": (csr, [csr.crow_indices(), csr.col_indices(), csr.values()]),
        "csc": (csc, [csc.ccol_indices(), csc.row_indices(), csc.values()]),
        "conjugate": (z.conj(), [z]),
        "negative": (z.conj().imag, [z]),
        "zero": (torch._efficientzerotensor(2), []),
        "jagged": (torch.nested.nested_tensor_from_jagged(eye, offsets), [eye, offsets]),
        "subclass": (eye.as_subclass(Tagged), [eye]),
        "traceable wrapper": (TwoTensor(eye, other := eye + 1), [eye, other]),
        "other wrapper": (Wrapper(eye), [eye]),
    }


@pytest.mark.parametrize("kind", kinds())
def test_blocks_are_ordinary_tensors_on_all_the_memory(kind):
    tensor, parts = kinds()[kind]
    found = list(blocks(tensor))
    where = lambda tensors: [t.untyped_storage().data_ptr() for t in tensors]
    assert where(found) == where(parts)
    assert all(map(is_ordinary, found))


def test_only_ordinary_tensors_are_packed():
    odd = [tensor for tensor, _ in kinds().values()]
    assert group_for_transfer([torch.ones(2), torch.ones(3), *odd])[-1] == [0, 1]
