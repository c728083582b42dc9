"""Trees of tensors: their containers, prefixes and paths, and operations on single leaves."""
