"""Devices and their streams, and the copies and sums that take tensors between them."""
