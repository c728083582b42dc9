// Device memory and pinned host memory. Fresh device memory is filled with NaNs.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "journal.h"
#include "ordering.h"

namespace sim {

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t n) override {
    use_context(current_device);
    if (!n) return {nullptr, Device(SIM, current_device)};
    auto* b =
        new Block{memset(c10::alloc_cpu(n), 0xFF, n), n, current_slot(current_device), {}, {}};
    std::lock_guard lock(state.mutex);
    enqueue(b->slot);  // a caching allocator may hand out memory its stream is still using
    b->log.push_back({b->slot,
                      state.stream[b->slot][b->slot],
                      true,
                      {0, int64_t(n), int64_t(n), {}},
                      "allocation"});
    state.peak[current_device] =
        std::max(state.peak[current_device], state.bytes[current_device] += n);
    return {b->ptr, b, &free_block, Device(SIM, current_device)};
  }

  void copy_data(void* d, const void* s, size_t n) const override { memcpy(d, s, n); }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {}

  void recordStream(const c10::DataPtr& p, Stream s) override {
    std::lock_guard lock(state.mutex);
    if (Block* b = block_of(p)) b->recorded.set(slot_of(s));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex d) override {
    std::lock_guard lock(state.mutex);
    c10::CachingDeviceAllocator::DeviceStats s;
    s.allocated_bytes[0].current = state.bytes[resolve(d)];
    s.allocated_bytes[0].peak = state.peak[resolve(d)];
    return s;
  }

  void resetAccumulatedStats(DeviceIndex) override {}

  void resetPeakStats(DeviceIndex d) override {
    std::lock_guard lock(state.mutex);
    state.peak[resolve(d)] = state.bytes[resolve(d)];
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    char* p = static_cast<char*>(c10::alloc_cpu(n + 1));
    std::lock_guard lock(state.mutex);
    state.pinned[p] = {n + 1, std::shared_ptr<void>(p, c10::free_cpu)};
    return {p, p,
            [](void* q) {
              std::lock_guard lock(state.mutex);
              state.pinned.erase(static_cast<char*>(q));
            },
            Device(c10::kCPU)};
  }

  void copy_data(void* d, const void* s, size_t n) const override { memcpy(d, s, n); }
};

auto* device_allocator = new DeviceAllocator;
auto* pinned_allocator = new PinnedAllocator;

std::shared_ptr<void> pinned_block(const void* q) {
  std::lock_guard lock(state.mutex);
  auto* p = static_cast<const char*>(q);
  auto it = state.pinned.upper_bound(p);
  if (it == state.pinned.begin()) return nullptr;
  --it;
  return p < it->first + it->second.first ? it->second.second : nullptr;
}

}  // namespace sim
