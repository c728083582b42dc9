"""After a replica has run, pass on the parameters and buffers that it assigned.

This covers assignments such as `self.count = self.count + 1`. Writes into a tensor's memory are
found by the lane's Module state instead.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fpar._torch.modules.forward_changes import IsKept
from fpar._torch.modules.labels import Label, Table, original_id
from fpar._torch.modules.objects import are_same
from fpar._torch.modules.weights import Weights
from fpar._torch.transforms import untransformed, unwrapped

_ABSENT = object()  # The old value of a buffer that the call registered.
_Buffer = tuple[Label, Table, object]  # The last item is the value from before the call.


def pass_on_weights(weights: Weights, is_kept: IsKept) -> bool:
    """Pass on the tensors that the call assigned. Returns False if any had to be dropped."""
    replica, complete = weights.replica, True
    buffers: Sequence[_Buffer] = weights.buffers
    if sum(map(len, replica.tables)) != weights.size:
        buffers = [*buffers, *_new_buffers(weights, is_kept)]
    if buffers:
        complete = _pass_on_buffers(weights, buffers, is_kept)
    if not are_same(values := weights.values(), weights.placed):
        assigned = {}
        for (name, (table, key, _)), old, new in zip(replica.slots.items(), weights.placed, values):
            if new is not old and is_kept(table, key):
                assigned[name] = new
                if old is not None and isinstance(new, nn.Parameter):
                    _pass_on_parameter(weights, replica.label(table, key), old, new)
        _update_given(weights, assigned)
    return complete


def _new_buffers(weights: Weights, is_kept: IsKept) -> list[_Buffer]:
    """Return the buffers that the call registered, and raise if it registered a parameter."""
    replica = weights.replica
    known = {(id(table), key) for table, key, _ in replica.slots.values()}
    known |= {(id(table), label.key) for label, table, _ in weights.buffers}
    copied = set(map(id, replica.dicts))
    found: list[_Buffer] = []
    for prefix, part in replica.root.named_modules():
        if prefix and f"{prefix}.".startswith(tuple(replica.scripted)):
            continue
        for key, _ in part.named_parameters(recurse=False):
            if (id(part._parameters), key) not in known and is_kept(part._parameters, key):
                raise RuntimeError(
                    f"functional_call: the Module made the parameter {prefix and prefix + '.'}"
                    f"{key} as it ran, and each call would draw its own. Call the Module once "
                    "directly first."
                )
        if id(vars(part)) in copied:  # Otherwise the call made this submodule too.
            for key in part._buffers:
                if (id(part._buffers), key) not in known:
                    found.append((replica.label(part._buffers, key), part._buffers, _ABSENT))
    return found


def _pass_on_buffers(weights: Weights, buffers: Sequence[_Buffer], is_kept: IsKept) -> bool:
    """Pass on the buffers that the call assigned. Returns False if any had to be dropped."""
    complete, in_use = True, {id(old) for _, _, old in buffers}
    for label, table, old in buffers:
        if (new := table.get(label.key)) is not old and is_kept(table, label.key):
            if weights.state is not None and new is not None and id(new) in in_use:
                # Each buffer is merged separately, so two of them cannot be the same tensor.
                new = table[label.key] = new.clone()
            in_use.add(id(new))
            complete &= _pass_on_buffer(weights, label, old, new)
    return complete


def _pass_on_buffer(weights: Weights, label: Label, old: object, new: Tensor | None) -> bool:
    """Pass on one assignment, and return whether that was possible."""
    state, aliases, module, key = weights.state, weights.aliases, label.owner, label.key
    if state is None:
        if not isinstance(old, Tensor) or id(old) in weights.own:
            module._buffers[key] = new
        return True
    # If the Module had the rows of all lanes, then every lane has made the same assignment.
    lanes_agree = original_id(module) in state.had_all_rows
    if isinstance(old, Tensor) and new is not None and (_form(new) == _form(old) or lanes_agree):
        if aliases is not None and aliases.has(old):
            aliases.rebind(old, new)
        else:
            state.rebind(old, new, label)
    elif lanes_agree:
        state.acquire_lock()
        state.assign(module, module._buffers, key, None if new is None else _detached(new))
    elif label.is_cache:
        return False
    elif old is _ABSENT:
        state.note_dropped(label)
        return False
    else:
        raise RuntimeError(
            f"functional_call: {type(module).__name__} changed its buffer {key!r} from "
            f"{_form(old)} to {_form(new)}, so the lanes' values cannot be merged. If it "
            "is a cache, register it with persistent=False. If it is state, call under "
            "fpar.whole_batch(module)."
        )
    return True


def _pass_on_parameter(weights: Weights, label: Label, old: Tensor, new: nn.Parameter) -> None:
    """Pass on a new Parameter, which is an update.

    Any other tensor in a parameter's place is derived from the weights, for this call only.
    """
    if label.kind != "parameter":
        return
    if any(new is tensor for tensor in weights.placed):  # The call has tied two weights.
        return
    if weights.state is None:
        if id(old) in weights.own:
            label.owner._parameters[label.key] = new
    elif weights.aliases is not None and weights.aliases.has(old):
        weights.aliases.rebind(old, new)


def _update_given(weights: Weights, assigned: dict[str, Tensor | None]) -> None:
    """Put the assigned tensors into the dict that was passed to the call, as torch does."""
    given, state, replica = weights.given, weights.state, weights.replica
    if not (assigned := {name: new for name, new in assigned.items() if name in given}):
        return
    if state is not None:
        # All lanes may share this dict. When the user's function returns, the dict must get its
        # old parameters and buffers back, because those receive the merged values.
        merged = {
            name: given[name]
            for name in assigned
            if replica.label(*replica.slots[name][:2]).kind != "attribute"
        }
        state.acquire_lock()
        state.on_return.insert(0, lambda: given.update(merged))
    given.update(assigned)


def _detached(tensor: Tensor) -> Tensor:
    """Return the tensor without a graph and outside any transform, so it can outlive the map."""
    with untransformed():
        return unwrapped(tensor).detach()


def _form(tensor: object) -> tuple[tuple[int, ...], torch.dtype] | None:
    return (tuple(tensor.shape), tensor.dtype) if isinstance(tensor, Tensor) else None
