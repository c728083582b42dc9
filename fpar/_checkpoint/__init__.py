"""`fpar.save` and `fpar.load`, on the files of `torch.distributed.checkpoint`."""
