// Every other op: check its devices, run the CPU's kernel, and log its reads and writes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "generator.h"
#include "tensors.h"

namespace sim {

template <class F>
c10::IValue map_tensors(const c10::IValue& v, F&& f) {
  if (v.isTensor()) return v.toTensor().defined() ? c10::IValue(f(v.toTensor())) : v;
  if (!v.isTensorList() && !v.isOptionalTensorList()) return v;
  c10::impl::GenericList out(v.toList().elementType());
  for (const auto& e : v.toListRef())
    out.push_back(map_tensors(e, f));
  return out;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& params = schema.arguments();
  size_t base = stack->size() - params.size();

  struct Arg {
    Tensor sim, cpu;
    bool write;
  };

  std::vector<Arg> args;
  std::map<const void*, c10::Storage> storages;
  Opt<Device> dev;
  auto same_device = [&](Device d) {
    TORCH_CHECK(!dev || *dev == d,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *dev, " and ", d, "! (", schema.name(), ")");
    dev = d;
  };
  for (size_t i = 0; i < params.size(); i++) {
    auto& v = (*stack)[base + i];
    bool write = params[i].alias_info() && params[i].alias_info()->isWrite(),
         indices = v.isOptionalTensorList();
    if (v.isDevice()) {
      same_device(Device(SIM, resolve(v.toDevice().index())));
      v = Device(c10::kCPU);
      continue;
    }
    v = map_tensors(v, [&](const Tensor& t) {
      if (t.is_cpu() && !write && (t.dim() == 0 || indices)) return t;
      same_device(t.device());
      if (!t.is_privateuseone()) return t;
      auto& s = storages[t.storage().unsafeGetStorageImpl()];
      if (!s) s = cpu_storage(t.storage());
      for (auto& a : args)
        if (a.sim.is_same(t)) {
          a.write |= write;
          return a.cpu;
        }
      return args.emplace_back(Arg{t, cpu_alias(t, s), write}).cpu;
    });
  }
  TORCH_CHECK(dev && dev->type() == SIM, schema.name(),
              ": expected a sim tensor or device, got a sim generator only");
  for (size_t i = 0; i < params.size(); i++) {
    auto type = params[i].type();
    if (auto o = type->cast<c10::OptionalType>()) type = o->getElementType();
    if (type->kind() != c10::TypeKind::GeneratorType) continue;
    auto& v = (*stack)[base + i];
    at::Generator g = v.isGenerator() ? v.toGenerator() : default_generator(dev->index());
    TORCH_CHECK(g.device().type() == SIM, "Expected a 'sim' device type for generator but found '",
                g.device().type(), "'");
    v = g.get<Generator>()->cpu;
  }
  c10::DeviceGuard guard(*dev);
  std::vector<Arg> fresh;
  {
    c10::impl::ForceDispatchKeyGuard plain(
        c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset);
    op.redispatchBoxed(CPU_KEYS, stack);
    for (auto& a : args) {  // out= arguments that the kernel resized
      if (!a.write) continue;
      if (a.sim.sizes() != a.cpu.sizes() || a.sim.strides() != a.cpu.strides()) {
        a.sim.unsafeGetTensorImpl()->set_sizes_and_strides(a.cpu.sizes(), a.cpu.strides());
        fit_storage(a.sim);
      }
      if (a.cpu.storage().data() != a.sim.storage().data()) cpu_alias(a.sim).copy_(a.cpu);
    }
    for (size_t i = base; i < stack->size(); i++)
      (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& t) {
        for (auto& a : args)
          if (a.cpu.is_same(t)) return a.sim;
        TORCH_CHECK_NOT_IMPLEMENTED(t.layout() == at::kStrided && !t.is_quantized(),
                                    "sim has dense tensors only");
        Tensor r = empty_strided(t.sizes(), t.strides(), t.scalar_type(), {}, dev, {});
        if (r.numel()) memcpy(r.data_ptr(), t.const_data_ptr(), r.storage().nbytes());
        r._set_conj(t.is_conj());
        r._set_neg(t.is_neg());
        return fresh.emplace_back(Arg{r, {}, true}).sim;
      });
  }
  int s = current_slot(dev->index());
  std::lock_guard lock(state.mutex);
  enqueue(s);
  for (auto* list : {&args, &fresh})
    for (auto& a : *list)
      touch(a.sim, s, a.write, schema.name());
  if (op.hasTag(at::Tag::data_dependent_output)) {  // item(), equal()
    note("sync ", schema.name());
    host_wait(state.stream[s]);
  }
}

}  // namespace sim
