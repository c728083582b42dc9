"""Split a call's arguments over the lanes, and join the lanes' results."""
