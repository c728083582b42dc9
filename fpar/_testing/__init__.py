"""The implementation of `fpar.testing`."""
