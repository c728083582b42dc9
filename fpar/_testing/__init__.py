"""The parts of `fpar.testing.assert_matches_one_device`."""
