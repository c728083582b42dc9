"""The parts of `fpar.testing`."""
