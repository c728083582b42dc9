// A device's random generator: a CPU generator under the device's name, with CUDA's rules for
// seeding.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <atomic>

#include "state.h"

namespace sim {

std::atomic<bool> capturing = false;  // as if every stream were being captured in a CUDA graph

struct Generator final : c10::GeneratorImpl {
  at::Generator cpu;
  int seedings = 0;  // on CUDA, each makes the next cuDNN RNN with dropout wait for the host

  Generator(DeviceIndex d, at::Generator shared)
      : GeneratorImpl(Device(SIM, d), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        cpu(std::move(shared)) {}

  explicit Generator(DeviceIndex d) : Generator(d, at::detail::createCPUGenerator()) {
    TORCH_CHECK(!capturing, "Cannot construct a new generator during graph capture");
  }

  void note_seeding(uint64_t s) {
    TORCH_CHECK(!capturing || s == current_seed(), "Cannot change the seed during graph capture");
    seedings += !capturing;
  }

  void set_current_seed(uint64_t s) override {
    note_seeding(s);
    if (!capturing) cpu.set_current_seed(s);
  }

  void set_offset(uint64_t o) override { cpu.set_offset(o); }

  uint64_t get_offset() const override { return cpu.get_offset(); }

  uint64_t current_seed() const override { return cpu.current_seed(); }

  uint64_t seed() override {
    set_current_seed(at::detail::createCPUGenerator().seed());
    return current_seed();
  }

  void set_state(const c10::TensorImpl& s) override {
    auto parsed = at::detail::createCPUGenerator();
    parsed.unsafeGetGeneratorImpl()->set_state(s);
    note_seeding(parsed.current_seed());
    cpu.unsafeGetGeneratorImpl()->set_state(s);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return cpu.unsafeGetGeneratorImpl()->get_state();
  }

  // These two share a state between generators. They copy nothing and do not count as seeding.
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    cpu = static_cast<Generator&>(*other).cpu;
  }

  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device().index(), cpu);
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

extern "C" void sim_set_capturing(bool on) { sim::capturing = on; }

extern "C" int sim_is_capturing() { return sim::capturing; }

extern "C" int sim_seedings(int device) {
  return sim::default_generator(device).get<sim::Generator>()->seedings;
}
