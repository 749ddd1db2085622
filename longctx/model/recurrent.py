"""Recurrent models: carrying the state from one window to the next."""

import copy
from typing import Any

import torch
from torch import Tensor


def _detached(value: Any) -> Any:
    """A copy of a cache that shares no graph or storage with it: caches are updated in place."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, list | tuple):
        return type(value)(map(_detached, value))
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    if "Cache" in type(value).__name__ or type(value).__module__.endswith("cache_utils"):
        value = copy.copy(value)
        vars(value).update(_detached(vars(value)))
    return value


def carried(module: Any, ids: Tensor, window: int) -> Tensor:
    """Run consecutive windows. Each starts from the state that the last one left, with no gradient through it."""
    outputs, state = [], dict[str, Any]()
    for piece in ids.split(window, 1):
        # The model overwrites the incoming state, which the backward pass still needs.
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.detach() if x.requires_grad else x.clone(), lambda x: x
        ):
            output = module(input_ids=piece, use_cache=True, **state)
        outputs.append(output[0])
        # The cache's name differs between models and versions, but it goes in under the name it came out by.
        state = {name: _detached(value) for name, value in list(output.items())[1:2]}
    return torch.cat(outputs, 1)
