// Making and resizing tensors, and seeing their bytes from the CPU.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace sim {

const c10::DispatchKeySet SIM_KEYS(c10::DispatchKey::PrivateUse1), CPU_KEYS(c10::DispatchKey::CPU);

c10::Storage cpu_storage(const c10::Storage& s) {
  return {c10::Storage::use_byte_size_t{}, s.nbytes(),
          c10::DataPtr(const_cast<void*>(s.data()), Device(c10::kCPU)), c10::GetCPUAllocator(),
          true};
}

Tensor cpu_alias(const Tensor& t, c10::Storage s = {}) {  // same bytes, seen as a CPU tensor
  Tensor r = at::detail::make_tensor<c10::TensorImpl>(s ? std::move(s) : cpu_storage(t.storage()),
                                                      CPU_KEYS, t.dtype());
  r.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  r._set_conj(t.is_conj());
  r._set_neg(t.is_neg());
  return r;
}

void resize_bytes(const c10::Storage& s, size_t n) {
  c10::DeviceGuard g(s.device());
  auto fresh = device_allocator->allocate(n);
  if (size_t keep = std::min(n, s.nbytes())) memcpy(fresh.get(), s.data(), keep);
  s.set_data_ptr_noswap(std::move(fresh));
  s.set_nbytes(n);
}

void fit_storage(const Tensor& t) {
  size_t n =
      at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
  if (t.numel() && n > t.storage().nbytes()) resize_bytes(t.storage(), n);
}

Tensor empty(c10::IntArrayRef size, Opt<at::ScalarType> dtype, Opt<at::Layout>, Opt<Device> d,
             Opt<bool> pin, Opt<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard g(d.value_or(Device(SIM)));
  return at::detail::empty_generic(size, device_allocator, SIM_KEYS, c10::dtype_or_default(dtype),
                                   format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Opt<at::ScalarType> dtype,
                     Opt<at::Layout>, Opt<Device> d, Opt<bool>) {
  c10::DeviceGuard g(d.value_or(Device(SIM)));
  return at::detail::empty_strided_generic(size, stride, device_allocator, SIM_KEYS,
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize_(const Tensor& t, c10::IntArrayRef size, Opt<at::MemoryFormat> format) {
  if (t.sizes() != size) t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  fit_storage(t);
  return t;
}

Tensor& set_storage(Tensor& t, c10::Storage s, int64_t offset, c10::IntArrayRef size,
                    c10::IntArrayRef stride) {
  TORCH_CHECK(s.device() == t.device(), "Attempted to set the storage of a tensor on device ",
              t.device(), " to a storage on ", s.device());
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(s));
  impl->set_storage_offset(offset);
  if (stride.size() == size.size())
    impl->set_sizes_and_strides(size, stride);
  else
    impl->set_sizes_contiguous(size);
  fit_storage(t);
  return t;
}

Tensor& set_empty(Tensor& t) { return set_storage(t, t.new_empty({0}).storage(), 0, {0}, {1}); }

void record_stream(Tensor& t, Stream s) {
  device_allocator->recordStream(t.storage().data_ptr(), s);
}

Tensor efficient_zeros(c10::IntArrayRef size, Opt<at::ScalarType> dtype, Opt<at::Layout>,
                       Opt<Device> d, Opt<bool>) {
  struct Null final : c10::Allocator {
    c10::DataPtr allocate(size_t) override { return {nullptr, Device(SIM, current_device)}; }

    void copy_data(void*, const void*, size_t) const override {}
  };

  static auto* null = new Null;
  c10::DeviceGuard g(d.value_or(Device(SIM)));
  return at::detail::empty_generic(size, null,
                                   SIM_KEYS | c10::DispatchKeySet(c10::DispatchKey::ZeroTensor),
                                   c10::dtype_or_default(dtype), {});
}

}  // namespace sim
