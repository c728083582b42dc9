"""Give an optimizer's state a form that does not depend on the layout of its parameters.

torch numbers the parameters, and each piece has a number of its own. Here the state of all the
pieces of one tensor goes under that tensor's name, and a moment has the tensor's own layout.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

from fpar._checkpoint.contents import Block, Blocks, Contents, Path, key_of, memory_of

# In torch's optimizers these are one number for a whole parameter, even for a 0-d parameter.
_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
_BY_PARAMETER = ("params", "param_names")


class OptimizerState:
    """Converts between an optimizer's own `state_dict` and the form that is stored.

    Args:
        contents: It must already list every tensor of the tree that has the optimizer in it.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, path: Path, contents: Contents) -> None:
        self._type, self._where = type(optimizer).__name__, f"{contents.caller}: {key_of(path)}"
        self._own = optimizer.state_dict()
        known: dict[object, tuple[str, Block]] = {}
        for at, blocks in contents.tensors.items():
            for block in blocks:
                known.setdefault(id(block.tensor), (key_of(at), block))
                # A Module's state_dict() has other tensors than its parameters, in the same memory.
                known.setdefault(memory_of(block.tensor), (key_of(at), block))
        # By name, the number and the block of each of the parameter's pieces.
        self._pieces: dict[str, list[tuple[int, Block]]] = {}
        self._names: list[list[str]] = []  # For each group.
        for group, numbered in zip(optimizer.param_groups, self._own["param_groups"]):
            names = []
            for param, number in zip(group["params"], numbered["params"]):
                if not (found := known.get(id(param)) or known.get(memory_of(param))):
                    raise ValueError(
                        f"{self._where} has a parameter of shape {tuple(param.shape)} that is not "
                        "in the tree, so its name and layout are not known. Put the parameters in "
                        "the same tree."
                    )
                name, block = found
                self._pieces.setdefault(name, []).append((number, block))
                names.append(name)
            self._names.append(list(dict.fromkeys(names)))

    def to_store(self) -> dict[str, Any]:
        state = {}
        for name, pieces in self._pieces.items():
            each = [self._own["state"].get(number) for number, _ in pieces]
            if any(each):
                if any(not own or own.keys() != each[0].keys() for own in each):
                    raise ValueError(
                        f"{self._where} has state for only some pieces of {name}. Give all of them "
                        "a gradient, as fpar.set_grads does."
                    )
                state[name] = {
                    key: self._stored(name, key, [x[key] for x in each]) for key in each[0]
                }
        groups = [
            {**{k: v for k, v in group.items() if k not in _BY_PARAMETER}, "params": names}
            for group, names in zip(self._own["param_groups"], self._names)
        ]
        return {**self._own, "state": state, "param_groups": groups, "type": self._type}

    def _stored(self, name: str, key: str, values: list[Any]) -> Any:
        blocks = [block for _, block in self._pieces[name]]
        shapes = [getattr(value, "shape", None) for value in values]
        if key not in _SCALARS and shapes == [block.tensor.shape for block in blocks]:
            return Blocks([block._replace(tensor=x) for block, x in zip(blocks, values)])
        self._check_is_whole(name, key, shapes[0] or isinstance(values[0], list))
        steps = {float(x) for x in values} if key == "step" else ()
        if len(steps) > 1:
            raise ValueError(
                f"{self._where} has taken more steps for some pieces of {name}. Give all of them "
                "a gradient in every step, as fpar.set_grads does."
            )
        return values[0]

    def _check_is_whole(self, name: str, key: str, has_elements: object) -> None:
        if has_elements and any(block.is_piece for _, block in self._pieces[name]):
            raise ValueError(
                f"{self._where} has the state {key!r} for {name}, which is split over the lanes, "
                "but that state does not have the parameter's shape. Such an optimizer needs "
                "whole tensors, so do not shard its parameters."
            )

    def new_tensor(self, path: Path, shape: torch.Size, dtype: torch.dtype) -> Blocks | None:
        """Return room for the stored moment at this path in the state, or None if it is not one."""
        if len(path) != 3 or path[0] != "state" or (name := str(path[1])) not in self._pieces:
            return None
        blocks = [block for _, block in self._pieces[name]]
        if path[2] in _SCALARS or shape != blocks[0].shape:
            self._check_is_whole(name, str(path[2]), shape)
            return None
        new = lambda block: torch.empty_like(block.tensor, dtype=dtype, requires_grad=False)
        return Blocks([block._replace(tensor=new(block)) for block in blocks])

    def check(self, stored: dict[str, Any]) -> None:
        """Raise unless the stored state is that of an optimizer like this one."""
        if stored["type"] != self._type:
            raise ValueError(
                f"{self._where} is of type {self._type}, but the saved one was of type "
                f"{stored['type']}. Use the same type, or leave the optimizer out of the tree to "
                "start with new optimizer state."
            )
        theirs = [group["params"] for group in stored["param_groups"]]
        if len(theirs) != len(self._names):
            raise ValueError(
                f"{self._where} has {len(self._names)} parameter groups, but the checkpoint has "
                f"{len(theirs)}. Build the optimizer as it was when it was saved."
            )
        for i, (names, saved) in enumerate(zip(self._names, theirs)):
            for name in sorted(set(names).symmetric_difference(saved)):
                here = "this optimizer" if name in names else "the checkpoint"
                raise ValueError(
                    f"{self._where} has {name} in parameter group {i} only in {here}. Build the "
                    "optimizer as it was when it was saved, with its parameters at the same paths."
                )

    def from_store(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return the argument for `load_state_dict`. The tensors must have been filled by now."""
        state = {
            number: {
                key: value.blocks[i].tensor if type(value) is Blocks else copy.deepcopy(value)
                for key, value in own.items()
            }
            for name, own in stored["state"].items()
            for i, (number, _) in enumerate(self._pieces[name])
        }
        groups = [
            {**saved, **{key: own[key] for key in _BY_PARAMETER if key in own}}
            for saved, own in zip(stored["param_groups"], self._own["param_groups"])
        ]
        others = {key: value for key, value in stored.items() if key != "type"}
        return {**others, "state": state, "param_groups": groups}
