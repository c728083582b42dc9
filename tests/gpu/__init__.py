"""Tests for a real GPU. `python -m tests.gpu` runs them, with the contract suite and a benchmark.

`pytest --backend=sim tests/gpu` runs the same tests on the simulator. That shows that the tests
themselves work, and `hardware.py` says what takes the place of each CUDA feature there.
"""
