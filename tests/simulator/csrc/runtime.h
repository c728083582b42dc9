// What torch.accelerator, torch.Stream and torch.Event call.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "generator.h"
#include "tensors.h"

namespace sim {

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream make(DeviceIndex d, int id) { return Stream(Stream::UNSAFE, Device(SIM, d), id); }

  c10::DeviceType type() const override { return SIM; }

  DeviceIndex deviceCount() const noexcept override { return DEVICES; }

  Device getDevice() const override { return Device(SIM, current_device); }

  // CUDA skips this for the current device, so a new thread on device 0 is left with no context.
  void setDevice(Device d) const override {
    auto i = use_context(d.index());
    thread_has_context |= i != current_device;
    current_device = i;
  }

  // Up to torch 2.13 at least, CUDA's event functions end by setting the current device again.
  static void use_event(DeviceIndex d) {
    use_context(d);
    use_context(current_device);
    thread_has_context = true;
  }

  // Guards restore the device with this one, which on CUDA makes no context.
  void uncheckedSetDevice(Device d) const noexcept override {
    if (d.has_index() && d.index() < DEVICES) current_device = d.index();
  }

  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }

  Stream getStream(Device d) const override {
    // CUDA's first call asks the current device for its range of stream priorities.
    [[maybe_unused]] static auto first = use_context(current_device);
    auto i = resolve(d.index());
    return make(i, current_stream[i]);
  }

  Stream getDefaultStream(Device d) const override { return make(resolve(d.index()), 0); }

  Stream getNewStream(Device d, int) const override {
    std::lock_guard lock(state.mutex);
    auto i = use_context(d.index());
    return make(i, 1 + state.next[i]++ % (STREAMS - 1));
  }

  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }

  Stream exchangeStream(Stream s) const override {
    auto old = getStream(s.device());
    current_stream[old.device_index()] = slot_of(s) % STREAMS;
    return old;
  }

  void record(void** e, const Stream& s, DeviceIndex d, c10::EventFlag) const override {
    TORCH_CHECK(d == -1 || d == s.device_index(), "Event device index ", int(d),
                " does not match recording stream's device index ", int(s.device_index()), ".");
    std::lock_guard lock(state.mutex);
    use_event(s.device_index());
    if (!*e) *e = new Clock;
    *static_cast<Clock*>(*e) = clock_of(slot_of(s));
  }

  void block(void* e, const Stream& s) const override {
    std::lock_guard lock(state.mutex);
    if (!e) return;
    use_event(s.device_index());
    join(state.stream[slot_of(s)], *static_cast<Clock*>(e));
  }

  void destroyEvent(void* e, DeviceIndex d) const noexcept override {
    if (e) use_event(d);
    delete static_cast<Clock*>(e);
  }

  void synchronizeEvent(void* e) const override {
    if (e) {
      note("sync event");
      host_wait(*static_cast<Clock*>(e));
    }
  }

  void synchronizeStream(const Stream& s) const override {
    note("sync stream");
    host_wait(state.stream[slot_of(s)]);
  }

  void synchronizeDevice(DeviceIndex d) const override {
    note("sync device");
    for (int i = 0; i < STREAMS; i++)
      host_wait(state.stream[resolve(d) * STREAMS + i]);
  }

  // A query always finds the work done, so it orders like a wait, but it does not block.
  bool queryEvent(void* e) const override {
    if (e) host_wait(*static_cast<Clock*>(e));
    return true;
  }

  bool queryStream(const Stream& s) const override {
    host_wait(state.stream[slot_of(s)]);
    return true;
  }

  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }

  void recordDataPtrOnStream(const c10::DataPtr& p, const Stream& s) const override {
    device_allocator->recordStream(p, s);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  DeviceIndex deviceCount() const override { return DEVICES; }

  DeviceIndex getCurrentDevice() const override { return current_device; }

  void setCurrentDevice(DeviceIndex d) const override { current_device = use_context(d); }

  DeviceIndex exchangeDevice(DeviceIndex d) const override {
    return std::exchange(current_device, use_context(d));
  }

  DeviceIndex maybeExchangeDevice(DeviceIndex d) const override {
    return std::exchange(current_device, resolve(d));
  }

  const at::Generator& getDefaultGenerator(DeviceIndex d) const override {
    return default_generator(d);
  }

  at::Generator getNewGenerator(DeviceIndex d) const override {
    return at::make_generator<Generator>(resolve(d));
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }

  bool isPinnedPtr(const void* p) const override { return bool(pinned_block(p)); }

  void resizePrivateUse1Bytes(const c10::Storage& s, size_t n) const override {
    resize_bytes(s, n);
  }
};

}  // namespace sim
