// The race checker. Each stream has a vector clock, and each block of memory a log of accesses.
#pragma once

#include <c10/core/impl/alloc_cpu.h>

#include "state.h"

namespace sim {

Clock& clock_of(int s) {
  join(state.stream[s], state.host);
  return state.stream[s];
}

void enqueue(int s) { clock_of(s)[s]++; }

void finish_transfers(const Clock& c, const void* only = nullptr) {
  for (auto it = state.transfers.begin(); it != state.transfers.end();) {
    if (c[it->slot] < it->tick || (only && (it->keep.get() != only || !it->to_host))) {
      ++it;
      continue;
    }
    if (it->to_host)
      it->host.copy_(it->staged);
    else if (memcmp(it->host.contiguous().data_ptr(), it->staged.data_ptr(), it->staged.nbytes()))
      state.reports +=
          "host race: pinned source changed during a non_blocking copy on " + name(it->slot) + "\n";
    it = state.transfers.erase(it);
  }
}

void host_wait(const Clock& c) {
  c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set);
  std::lock_guard lock(state.mutex);
  join(state.host, c);
  finish_transfers(state.host);
}

void free_block(void* ctx) {
  std::unique_ptr<Block> b(static_cast<Block*>(ctx));
  std::lock_guard lock(state.mutex);
  // The allocator waits for an event on each recorded stream, and so for all that it waited for.
  Clock safe = clock_of(b->slot);
  for (size_t slot = 0; slot < b->recorded.size(); slot++)
    if (b->recorded[slot]) join(safe, clock_of(slot));
  for (auto& a : b->log)
    if (!b->recorded[a.slot] && safe[a.slot] < a.tick) {
      state.reports += c10::str("missing record_stream: ", b->n, " bytes from ", name(b->slot),
                                " freed while ", a.op, " may be pending on ", name(a.slot), "\n");
      break;
    }
  state.bytes[b->slot / STREAMS] -= b->n;
  c10::free_cpu(b->ptr);
}

Block* block_of(const c10::DataPtr& p) { return p.cast_context<Block>(&free_block); }

void touch(const Tensor& t, int slot, bool write, const std::string& op) {  // lock held
  Block* b = t.numel() ? block_of(t.storage().data_ptr()) : nullptr;
  if (!b) return;
  int64_t item = t.itemsize(), lo = t.storage_offset() * item;
  Region r{lo, lo + item, item, {}};
  for (int d = 0; d < t.dim(); d++)
    if (t.size(d) > 1 && t.stride(d)) {
      r.dims.emplace_back(t.size(d), t.stride(d) * item);
      r.hi += (t.size(d) - 1) * t.stride(d) * item;
    }
  const Clock& now = state.stream[slot];
  for (auto it = b->log.rbegin(); it != b->log.rend(); ++it)
    if ((write || it->write) && now[it->slot] < it->tick && r.overlaps(it->region)) {
      state.reports += c10::str("missing wait: ", write ? "write" : "read", " by ", op, " on ",
                                name(slot), " races with ", it->write ? "write" : "read", " by ",
                                it->op, " on ", name(it->slot), "\n");
      break;
    }
  std::erase_if(b->log, [&](const Access& a) {
    return state.host[a.slot] >= a.tick || (a.slot == slot && a.write == write && a.region == r);
  });
  b->log.push_back({slot, now[slot], write, std::move(r), op});
}

}  // namespace sim
