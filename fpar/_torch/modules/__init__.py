"""Modules in lanes.

`functional_call` swaps tensors into the Module and out again, so threads that share a Module
corrupt it. In a lane, each call works on a shell instead: a private copy of the Module's Python
structure that holds the given tensors for good.
"""

from fpar._torch.modules.call import call_on_replica, install, observer

__all__ = ["call_on_replica", "install", "observer"]
