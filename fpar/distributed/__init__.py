"""Run the same program on many processes and hosts, on `torch.distributed`."""

from fpar.distributed._job import init, process_count, process_index, shutdown
from fpar.distributed._launch import launch
from fpar.distributed._local import local

__all__ = ["init", "launch", "local", "process_count", "process_index", "shutdown"]
