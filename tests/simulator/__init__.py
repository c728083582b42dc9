"""A simulated accelerator with four devices, `sim:0` to `sim:3`, that reports stream races.

Kernels run at once on the CPU, and vector clocks say what an asynchronous device could have run
out of order. `pytest --backend=sim` installs it; put work inside `with checked():`.

- Installing is for the whole process and for good, and must precede the first `backward()`.
- A host synchronisation (`.item()`, a blocking copy, `query()`) hides earlier races on that
  stream. Test under streams other than the default too.
- Freeing a tensor and only then waiting is reported, though CUDA allows it. Any op accepts a 0-d
  CPU tensor, which is laxer than CUDA.
- There are no LSTM, GRU or sparse kernels, autocast covers six ops, and it says nothing of speed.
"""

from .backend import DEVICES, install
from .counters import Copy, Counts, contexts, counted, thread_has_context
from .faults import broken_link
from .races import StreamRace, checked, reports, synchronize_all

__all__ = [
    "DEVICES",
    "Copy",
    "Counts",
    "StreamRace",
    "broken_link",
    "checked",
    "contexts",
    "counted",
    "install",
    "reports",
    "synchronize_all",
    "thread_has_context",
]
