"""One optimizer step's gradient, the same however its rows are split among passes and processes."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator

from longctx.batch import Batch
from longctx.model.language import Scores, next_tokens
from longctx.runtime import devices


def micro_batches(rows: Sequence[Batch], max_tokens: int) -> list[Batch]:
    """Rows of one length stacked together, so that nothing is padded."""
    stacked = []
    for length, same in itertools.groupby(sorted(rows, key=lambda row: row.length), lambda row: row.length):
        group, size = list(same), max(1, max_tokens // length)
        stacked += [Batch.stack(group[start : start + size]) for start in range(0, len(group), size)]
    return stacked


def own_share(rows: Sequence[Batch], rank: int, replicas: int, max_tokens: int) -> list[Batch]:
    """This replica's passes. All replicas make equally many, since each pass may need them all to take part."""
    shares = [micro_batches(rows[each::replicas], max_tokens) for each in range(replicas)]
    stub = rows[0].map(lambda tensor: tensor[:1, :8])
    idle = replace(stub, weights=torch.zeros_like(stub.weights))
    return shares[rank] + [idle] * (max(map(len, shares)) - len(shares[rank]))


def padded(batch: Batch, multiple: int) -> Batch:
    """Unscored tokens at the end, which causal attention hides from the others."""
    extra = -batch.length % multiple
    longer = batch.map(lambda tensor: F.pad(tensor, (0, extra)))
    longer.positions[:, batch.length :] = batch.positions[:, -1:]
    return longer


@contextmanager
def _forward(accelerator: Accelerator, model: Any, batch: Batch) -> Iterator[tuple[Scores, torch.Tensor]]:
    """Yield the scores and which of them are text. Under context parallelism the backward pass belongs inside."""
    size = devices.context_parallel_size()
    if size == 1:
        yield model(batch), (batch.weights > 0) & ~batch.answer
        return
    batch = padded(batch, 2 * size).to(accelerator.device)
    span = int(batch.positions.max()) + 1
    labels, weights, text = map(next_tokens, (batch.ids, batch.weights, (batch.weights > 0) & ~batch.answer))
    buffers = [*vars(batch).values(), labels, weights, text]
    with accelerator.maybe_context_parallel(buffers, [1] * len(buffers), set(buffers)):
        yield model(batch, shard_of=(span, labels, weights)), text.roll(1, 1)


def accumulate(accelerator: Accelerator, model: Any, passes: Sequence[Batch], total_weight: float) -> dict[str, float]:
    """Add the gradient of the step's weighted mean loss, and return the step's figures over all processes."""
    sums = torch.zeros(4, dtype=torch.float64, device=accelerator.device)
    for index, batch in enumerate(passes):
        # Holding gradients back under FSDP would keep them unsharded.
        wait = index < len(passes) - 1 and not accelerator.is_fsdp2
        with (
            accelerator.no_sync(model) if wait else nullcontext(),
            _forward(accelerator, model, batch) as (scores, text),
        ):
            # The processes' gradients are averaged, so each is scaled up by their number.
            accelerator.backward(scores.loss * (accelerator.num_processes / total_weight))
            text = text.to(sums.device)
            sums += torch.stack([scores.loss.detach(), scores.nll[text].sum(), scores.correct[text].sum(), text.sum()])
    loss, nll, correct, count = accelerator.reduce(sums, "sum").tolist()
    return {"loss": loss / total_weight, "nll": nll / max(count, 1), "token_accuracy": correct / max(count, 1)}
