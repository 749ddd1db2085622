"""The processes of one job, as Accelerate started them."""

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from longctx.errors import LongctxError

Item = TypeVar("Item")
Result = TypeVar("Result")
_in_a_share = ContextVar("in_a_share", default=False)


def state() -> PartialState:
    # Rotary angles need float64, which Apple's MPS lacks, so anything but CUDA runs on the CPU.
    asked = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    # A process with no share of the last trials waits for them, which at 2,048,000 outlasts the usual timeout.
    return PartialState(cpu=asked or not torch.cuda.is_available(), timeout=timedelta(hours=12))


def count() -> int:
    return int(state().num_processes)


def is_main() -> bool:
    return bool(state().is_main_process)


def on_main(work: Callable[[], Result]) -> Result:
    """Run `work` on the first process. All of them get its result, or its error."""
    if count() == 1:
        return work()
    outcome: list = [None, None]
    if is_main():
        try:
            outcome[0] = work()
        except (LongctxError, OSError) as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome)
    if failure is not None:
        raise failure
    return result


def gather(value: Item) -> list[Item]:
    """Every process's value, in rank order."""
    return gather_object([value]) if count() > 1 else [value]


def share(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work` on each item, dealt among the processes. All of them get every result, in order.

    Work that was itself dealt to one process is not dealt again, since the others are busy with their own.
    """
    if _in_a_share.get():
        return [work(item) for item in items]
    token = _in_a_share.set(True)
    try:
        own = [work(item) for item in items[state().process_index :: count()]]
    finally:
        _in_a_share.reset(token)
    dealt = gather(own)
    return [dealt[index % count()][index // count()] for index in range(len(items))]
