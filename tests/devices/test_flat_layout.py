"""Tensors keep their values and strides in a flat buffer, and never overlap there."""

import pytest
import torch

from fpar._devices.packing import FlatLayout
from fpar._trees.specs import TensorSpec, contiguous_strides, dense_strides

CPU = torch.device("cpu")


def awkward_tensors(dtype):
    numbers = torch.arange(1, 121).to(dtype)
    return [
        numbers[:3],
        numbers[7],
        numbers[:0].view(2, 0, 3),
        numbers[:6].view(2, 3).T,
        numbers[::7],
        numbers[:2].expand(3, 2),
        numbers.view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    ]


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 3), (1, 4, 1), (2, 3, 4, 5)])
def test_contiguous_strides_are_torchs(shape):
    assert tuple(contiguous_strides(shape)) == torch.empty(shape).stride()


def test_mixed_dtypes_fit_in_a_slice_of_a_byte_buffer():
    dtypes = torch.bool, torch.cdouble, torch.int8, torch.bfloat16, torch.int64
    tensors = [tensor for dtype in dtypes for tensor in awkward_tensors(dtype)]
    layout = FlatLayout(TensorSpec(t.dtype, t.shape, dense_strides(t)) for t in tensors)
    buffer = torch.zeros(layout.nbytes + 64, dtype=torch.uint8)
    for view, tensor in zip(layout.views(buffer[32:-32]), tensors, strict=True):
        view.copy_(tensor)
    assert not buffer[:32].any() and not buffer[-32:].any()
    for view, tensor in zip(layout.views(buffer[32:-32].clone()), tensors, strict=True):
        assert torch.equal(view, tensor) and view.stride() == tensor.clone().stride()


@pytest.mark.parametrize("alignment", [16, 64])
def test_packing_aligns_each_tensor_and_zeroes_the_padding(alignment):
    tensors = awkward_tensors(torch.float32)
    layout = FlatLayout((TensorSpec(t.dtype, t.shape) for t in tensors), alignment)
    flat = layout.pack(tensors, CPU)
    assert flat.nbytes == layout.nbytes
    assert flat.count_nonzero() == sum(tensor.numel() for tensor in tensors)
    for view, tensor in zip(layout.views(flat), tensors, strict=True):
        assert torch.equal(view, tensor) and view.storage_offset() * 4 % alignment == 0


def test_buffers_without_strides_can_be_added_whatever_the_memory_formats():
    a, b = torch.arange(6.0).view(2, 3), torch.arange(6.0).view(3, 2).T
    layout = FlatLayout([TensorSpec(a.dtype, a.shape)])
    (total,) = layout.views(layout.pack([a], CPU) + layout.pack([b], CPU))
    assert torch.equal(total, a + b)
