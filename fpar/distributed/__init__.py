"""Run the same program on many processes and hosts, on `torch.distributed`."""

from fpar.distributed._job import init, local, process_count, process_index, shutdown
from fpar.distributed._launch import launch

__all__ = ["init", "launch", "local", "process_count", "process_index", "shutdown"]
