// A device's random generator: a CPU generator under the device's name.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "state.h"

namespace sim {

struct Generator final : c10::GeneratorImpl {
  at::Generator cpu = at::detail::createCPUGenerator();

  explicit Generator(DeviceIndex d)
      : GeneratorImpl(Device(SIM, d), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t s) override { cpu.set_current_seed(s); }

  void set_offset(uint64_t o) override { cpu.set_offset(o); }

  uint64_t get_offset() const override { return cpu.get_offset(); }

  uint64_t current_seed() const override { return cpu.current_seed(); }

  uint64_t seed() override { return cpu.seed(); }

  void set_state(const c10::TensorImpl& s) override { cpu.unsafeGetGeneratorImpl()->set_state(s); }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return cpu.unsafeGetGeneratorImpl()->get_state();
  }

  Generator* clone_impl() const override {
    auto* g = new Generator(device().index());
    g->cpu = cpu.clone();
    return g;
  }
};

const at::Generator& default_generator(DeviceIndex d) {
  static auto* gens = [] {
    auto* v = new std::vector<at::Generator>;
    for (int i = 0; i < DEVICES; i++)
      v->push_back(at::make_generator<Generator>(i));
    return v;
  }();
  return (*gens)[resolve(d)];
}

}  // namespace sim
