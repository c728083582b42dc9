// What tests count: a line of text for each copy, host synchronisation and use of a device.
#pragma once

#include "state.h"

namespace sim {

template <class... Words>
void note(const Words&... words) {
  std::lock_guard lock(state.mutex);
  if (state.journaling) state.journal += c10::str(words..., "\n");
}

// Called wherever CUDA would create the device's context.
DeviceIndex use_context(DeviceIndex index) {
  index = resolve(index);
  std::lock_guard lock(state.mutex);
  state.contexts.set(index);
  note("context ", int(index));
  return index;
}

}  // namespace sim
