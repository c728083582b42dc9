"""Call a Module in a lane, without disturbing the other lanes that share it.

torch's `functional_call` swaps tensors into the Module and out again, so threads that share a
Module corrupt it. In a lane, each call runs on a *replica* instead. That is a private copy of the
Module's Python structure, which holds the given tensors and is discarded after the call.

`call.py` has the steps of one call, and is the place to start reading:

1. `replica` copies the structure.
2. `weights` puts the given tensors into the replica, and `attributes` redirects whatever else in it
   refers to the original Module.
3. The replica runs.
4. `weight_updates` and `attribute_updates` pass on what the call assigned.

`protocols` says what these steps need from the lane.
"""

from fpar._torch.modules.call import call_on_replica, observer

__all__ = ["call_on_replica", "observer"]
