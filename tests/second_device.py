"""A stand-in for a GPU's separate memory. Its tensors live on the CPU, and obey CUDA's rules on what may meet what."""

import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
from accelerate import Accelerator
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from longctx.runtime import devices

CARD = torch.device("cpu", 1)
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "backward", "view_as", "expand_as", "reshape_as"}
_INDEXING = {"__getitem__", "__setitem__"}


def on_card(tensor):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "on_card", False)


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and not each.is_meta]


def _place(values, there):
    for tensor in _tensors(values):
        tensor.untyped_storage().on_card = there


def _destination(name, args, kwargs):
    """Whether a call asks for the card, or None if it names no device."""
    named = [kwargs.get("device"), *(args[1:2] if name in ("to", "type_as") else ()), "cpu" if name == "cpu" else None]
    for each in named:
        if isinstance(each, torch.Tensor):
            return on_card(each)
        if isinstance(each, str | torch.device):
            return torch.device(each) == CARD
    return False if name == "tensor" else None


def _breaks_a_rule(name, args, kwargs):
    given = _tensors((args, kwargs))
    if name in _MAY_MIX or not any(map(on_card, given)):
        return False
    if name in ("numpy", "__array__") or kwargs.get("generator"):
        return True
    if name in _INDEXING:  # the host may index the card, and a slice of either may be filled from the other
        indices = _tensors(args[1])
        if not on_card(args[0]) and any(on_card(each) and each.ndim for each in indices):
            return True
        return bool(indices) and any(each.ndim and on_card(each) != on_card(args[0]) for each in _tensors(args[2:]))
    in_place = name.endswith("_") and not name.endswith("__")
    return any(not on_card(each) and (each.ndim or (in_place and each is args[0])) for each in given)


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__":
            found, attribute = function(*args), getattr(function.__self__, "__name__", "")
            if attribute == "grad":
                _place(found, on_card(args[0]))
            return CARD if attribute == "device" and on_card(args[0]) else found
        if name == "grad":
            for gradient, leaf in zip(found := function(*args, **kwargs), _tensors(args[1]), strict=True):
                _place(gradient, on_card(leaf))
            return found
        there, given = _destination(name, args, kwargs), _tensors((args, kwargs))
        if there is None and _breaks_a_rule(name, args, kwargs):
            raise RuntimeError(f"{name} would mix the host's memory and the device's")
        found = function(*args, **kwargs)
        if there is not None and any(found is each and on_card(each) != there for each in given):
            found = found.clone()
        held = {each.untyped_storage()._cdata for each in given}
        new = [each for each in _tensors(found) if each.untyped_storage()._cdata not in held]
        _place(new, any(map(on_card, given)) if there is None else there)
        return found


@contextmanager
def second_device():
    """Models go to the stand-in, and still take a CPU's kernels. A backward pass is not checked."""
    sharing_threads = devices.sharing_threads

    def in_its_thread(work):
        with SecondDevice() if threading.current_thread() is not threading.main_thread() else nullcontext():
            return work()

    with (
        mock.patch.object(devices, "device", lambda: CARD),
        mock.patch.object(
            devices, "sharing_threads", lambda *works: sharing_threads(*(partial(in_its_thread, x) for x in works))
        ),
        mock.patch.object(Accelerator, "device", CARD),
        SecondDevice(),
    ):
        yield
