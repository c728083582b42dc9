// Copies to, from and between devices.
#pragma once

#include "tensors.h"

namespace sim {

int place_of(const Tensor& t) { return t.is_privateuseone() ? t.device().index() : HOST; }

// CUDA's rules: a peer copy runs on the source's current stream, fenced both ways with the
// destination's current stream; a blocking host copy synchronises the current stream.
void transfer(const Tensor& src, const Tensor& dst, bool non_blocking) {
  if (!dst.numel()) return;
  bool from = src.is_privateuseone(), to = dst.is_privateuseone();
  int s = current_slot((from ? src : dst).device().index()),
      peer = to ? current_slot(dst.device().index()) : s;
  Tensor a = cpu_alias(src), b = cpu_alias(dst);
  c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set);
  std::lock_guard lock(state.mutex);
  join(state.stream[s], state.stream[peer]);
  enqueue(s);
  if (from) touch(src, s, false, "copy_");
  if (to) touch(dst, s, true, "copy_");
  join(state.stream[peer], state.stream[s]);
  auto pin = from && to ? nullptr : pinned_block((from ? dst : src).storage().data());
  std::pair link(place_of(src), place_of(dst));
  note("copy ", link.first, " ", link.second, " ", dst.nbytes(), " ", s / STREAMS, " ", s % STREAMS,
       " ", non_blocking, " ", bool(pin));
  if (state.broken_links.contains(link)) a = a.clone().zero_();
  if (from && to) {
    b.copy_(a);
    return;
  }
  if (pin) finish_transfers(state.stream[s], pin.get());
  if (pin && non_blocking && from) {  // the host sees garbage until it synchronises
    state.transfers.push_back({s, state.stream[s][s], true, pin, b, a.clone()});
    if (b.is_floating_point() || b.is_complex())
      b.fill_(NAN);
    else
      b.fill_(113);
    return;
  }
  b.copy_(a);
  if (pin && non_blocking)
    state.transfers.push_back(
        {s, state.stream[s][s], false, pin, a, a.clone(at::MemoryFormat::Contiguous)});
  if (!non_blocking || from) {
    note("sync copy_");
    host_wait(state.stream[s]);
  }
}

// Copying a tensor that Python owns can take the GIL. That must not happen under the lock, which a
// thread that holds the GIL needs in order to free memory.
Tensor copy_from(const Tensor& src, const Tensor& dst, bool non_blocking) {
  transfer(src, dst, non_blocking);
  return dst;
}

}  // namespace sim
