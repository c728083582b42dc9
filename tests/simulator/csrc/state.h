// The devices, their streams, and everything that the simulator remembers.
#pragma once

#include <ATen/core/Tensor.h>

#include <bitset>
#include <list>
#include <map>
#include <mutex>
#include <set>

namespace sim {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr int HOST = -1;
constexpr int DEVICES = 4;
constexpr int STREAMS = 33;               // the default stream and a pool of 32
constexpr int SLOTS = DEVICES * STREAMS;  // a slot is one stream of one device
template <class T>
using Opt = std::optional<T>;

using Clock = std::array<uint64_t, SLOTS>;

void join(Clock& a, const Clock& b) {
  for (int i = 0; i < SLOTS; i++)
    a[i] = std::max(a[i], b[i]);
}

struct Region {  // all in bytes
  int64_t lo, hi, item;
  std::vector<std::pair<int64_t, int64_t>> dims;  // (size, stride)
  bool operator==(const Region&) const = default;

  template <class F>
  void each(F&& f, int64_t at, size_t d = 0) const {
    if (d == dims.size()) {
      for (int64_t i = 0; i < item; i++)
        f(at + i);
      return;
    }
    for (int64_t i = 0; i < dims[d].first; i++)
      each(f, at + i * dims[d].second, d + 1);
  }

  bool overlaps(const Region& o) const {
    if (hi <= o.lo || o.hi <= lo) return false;
    std::vector<bool> mark(std::max(hi, o.hi));
    bool hit = false;
    each([&](int64_t b) { mark[b] = true; }, lo);
    o.each([&](int64_t b) { hit = hit || mark[b]; }, o.lo);
    return hit;
  }
};

struct Access {
  int slot;
  uint64_t tick;
  bool write;
  Region region;
  std::string op;
};

struct Block {
  void* ptr;
  size_t n;
  int slot;
  std::vector<Access> log;
  std::bitset<SLOTS> recorded;
};

struct Transfer {
  int slot;
  uint64_t tick;
  bool to_host;
  std::shared_ptr<void> keep;
  Tensor host, staged;
};

struct State {
  std::recursive_mutex mutex;
  Clock stream[SLOTS]{}, host{};
  int next[DEVICES]{};
  int64_t bytes[DEVICES]{}, peak[DEVICES]{};
  std::map<const char*, std::pair<size_t, std::shared_ptr<void>>> pinned;
  std::list<Transfer> transfers;
  std::string reports;
  std::bitset<DEVICES> contexts;
  std::set<std::pair<int, int>> broken_links;
  bool journaling = false;
  std::string journal;
};

State& state = *new State;  // leaked on purpose: tensors may die after static destructors
thread_local DeviceIndex current_device = 0;
thread_local bool thread_has_context = false;
thread_local int current_stream[DEVICES] = {};

DeviceIndex resolve(DeviceIndex i) {
  TORCH_CHECK(i < DEVICES, "sim error: invalid device ordinal ", int(i));
  return i < 0 ? current_device : i;
}

int slot_of(const Stream& s) {
  TORCH_CHECK(s.device_type() == SIM && s.id() >= 0 && s.id() < STREAMS, "not a sim stream: ", s);
  return resolve(s.device_index()) * STREAMS + s.id();
}

int current_slot(DeviceIndex d) { return d * STREAMS + current_stream[d]; }

std::string name(int s) { return c10::str("sim:", s / STREAMS, "/stream", s % STREAMS); }

}  // namespace sim
