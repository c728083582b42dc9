"""The training step, `grad_and_value`."""
