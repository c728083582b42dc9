"""Checks of the details of Modules and Parameters that `modules` and `copy_on_write` rely on.

The internals of the compiler that `modules.traced` uses cannot be checked without importing it. If
one of those changes, compiling a Module's call raises.
"""

from __future__ import annotations

import inspect
import operator
import sys

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from fpar._torch import callers, copy_on_write
from fpar._torch.checks.names import require_use
from fpar._torch.checks.samples import sample
from fpar._torch.compatibility import require
from fpar._torch.modules import hooks
from fpar._torch.modules.replica import RNN_WEIGHT_LISTS

_NAMES_IN_TORCH = (
    "_C.DisableTorchFunctionSubclass",
    "_C._autograd._get_data_attr",
    "_C._dynamo.eval_frame.set_eval_frame",
    "nn.utils.parametrize._cache_enabled",
    "nn.utils.stateless._reparametrize_module",
    "nn.utils.stateless._untie_named_tensors_map",
)
_MODULE_ATTRIBUTES = (
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
    "_is_full_backward_hook",
    *hooks.TABLES,
)


def check_module_internals() -> None:
    """Check the private names through which a replica is made, and the callers are recognised."""
    operator.attrgetter(*_NAMES_IN_TORCH)(torch)
    found = vars(nn.Module())
    for name in _MODULE_ATTRIBUTES:
        require(name in found, f"a Module no longer has {name}")
    for name in RNN_WEIGHT_LISTS:
        require_use(nn.RNNBase._init_flat_weights, name)
    pruning = inspect.get_annotations(BasePruningMethod)
    require("_tensor_name" in pruning, "pruning hooks no longer have _tensor_name")
    for module, name in (
        (callers.PARAMETER_MODULE, "Parameter"),
        (callers.OPTIMIZER_MODULE, "Optimizer"),
    ):
        require(hasattr(sys.modules.get(module), name), f"{name} is no longer in {module}")


def check_aliases() -> None:
    """Check that an alias shares its source's memory and version, until it is moved."""
    source = sample()
    alias = copy_on_write.alias_of(source, Tensor)
    alias.add_(1)
    require(source[0] == 2 and source._version == 1, "an alias does not share its source")
    copy_on_write.move_to_memory(alias, source.clone(), own_version=True)
    alias.add_(1)
    require(source[0] == 2 and source._version == 1, "a moved alias still shares its source")
    require(alias[0] == 3, "a moved alias has lost its value")

    class Marked(Tensor):
        _is_param = True

    is_parameter = isinstance(source.as_subclass(Marked), nn.Parameter)
    require(is_parameter, "isinstance(tensor, Parameter) no longer reads _is_param")
