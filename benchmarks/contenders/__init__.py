"""The things that are timed. Each function takes a workload's name and returns a `Run`."""
