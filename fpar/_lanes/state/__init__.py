"""The state of the Modules that a call's lanes use.

Each lane writes to copies of its own: `table` keeps them, and `aliases` makes them on demand. When
all lanes have succeeded, `races` checks that they saw the same Module, and `merge` compares the
copies and updates the Module. The other modules are their helpers.
"""
