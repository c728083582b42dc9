"""fpar against the other ways to take a step. Run `python -m benchmarks --help`."""
