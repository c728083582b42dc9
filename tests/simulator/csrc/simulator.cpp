// The one translation unit: registration with torch, and the functions that Python calls.
// There is no Python.h and no callback into Python.
#include <ATen/autocast_mode.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "copies.h"
#include "kernels.h"
#include "runtime.h"

using namespace sim;

// Without these, copying a lazily conjugated or negated tensor recurses until the stack overflows.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  using namespace at;
  // clang-format off
#define LOW(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
  LOW(mm) LOW(addmm) LOW(bmm) LOW(matmul) LOW(linear) LOW(conv2d)  // a subset of CUDA's list
  // clang-format on
}

extern "C" void sim_install() {
  c10::impl::registerDeviceGuard(SIM, new Guard);
  c10::SetAllocator(SIM, device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  auto key = c10::DispatchKey::PrivateUse1;
  auto boxed = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); };
  auto& m = *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_efficientzerotensor", efficient_zeros);
  m.impl("resize_", resize_);
  m.impl("_copy_from", copy_from);
  m.impl("record_stream", record_stream);
  m.impl("set_", set_empty);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("native_dropout", at::native::native_dropout_cpu);  // made of ops: uses the device's RNG
  for (auto* n : {"convolution", "_convolution", "convolution_backward"})
    m.impl(n, boxed());
  auto& d = c10::Dispatcher::singleton();
  for (auto& n : d.getAllOpNames()) {  // ahead of composite kernels, as CUDA's own kernels are
    auto op = d.findOp(n);
    if (n.getNamespace() == "aten" && op->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
        !op->hasKernelForDispatchKey(key))
      m.impl(c10::toString(n).c_str(), boxed());
  }
  (new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__))->fallback(boxed());
  auto& lib =
      *new torch::Library(torch::Library::DEF, "simulator", std::nullopt, __FILE__, __LINE__);
  lib.def("default_generator", [](int64_t i) { return default_generator(i); });
}

static const char* take(std::string& text) {
  thread_local std::string taken;
  std::lock_guard lock(state.mutex);
  taken = std::exchange(text, {});
  return taken.c_str();
}

extern "C" const char* sim_take_reports() { return take(state.reports); }

extern "C" const char* sim_take_journal() { return take(state.journal); }

extern "C" bool sim_exchange_journaling(bool on) {
  std::lock_guard lock(state.mutex);
  return std::exchange(state.journaling, on);
}

extern "C" bool sim_has_context(int device) {
  std::lock_guard lock(state.mutex);
  return state.contexts[device];
}

extern "C" bool sim_thread_has_context() { return thread_has_context; }

extern "C" void sim_break_link(int source, int destination, bool broken) {
  std::lock_guard lock(state.mutex);
  if (broken)
    state.broken_links.emplace(source, destination);
  else
    state.broken_links.erase({source, destination});
}

// Unlike torch's own, this leaves no trace in the journal or the contexts.
extern "C" void sim_synchronize_all() {
  for (const Clock& clock : state.stream)
    host_wait(clock);
}
