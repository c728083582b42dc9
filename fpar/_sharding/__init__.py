"""`fpar.shard`, and the whole tensors that are made of its pieces."""
