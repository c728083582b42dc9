"""The state of the Modules that the lanes of one call use.

Lanes share the user's Module, so each lane writes to copies of its own. `lane_state` is what a
Module's call talks to. `table` keeps the copies of all lanes. Buffers are copied before each call,
and `aliases` has any other tensor copied when the lane is about to write to it.

When all lanes have succeeded, `races` checks that they saw the same Module. Then `merge` compares
the copies and updates the Module. The other modules are helpers of these.
"""
