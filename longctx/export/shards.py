"""A checkpoint's weights, read and written a shard at a time, so that no whole copy of the model is held."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from longctx.store.checkpoint import SHARD_BYTES, Checkpoint


def _stored(folder: Path) -> Iterator[tuple[Path, str, int]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((path, name, math.prod(file.get_slice(name).get_shape())) for name in file.keys())  # noqa: SIM118


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:  # opened for each, so that the pages read are let go
        return file.get_tensor(name).clone()


def write_weights(
    checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, change: Callable[[str, Tensor], Tensor]
) -> None:
    source = Path(checkpoint.source)

    def converted(name: str, tensor: Tensor) -> Tensor:
        """At its own precision a model keeps each tensor's type, as some hold their router in fp32."""
        keeps = dtype == checkpoint.config.dtype or not tensor.is_floating_point()
        return change(name, tensor).to(tensor.dtype if keeps else dtype)

    if not (checkpoint.manifest.files and checkpoint.stored.is_plain):  # only transformers knows its layout
        model = checkpoint.weights(dtype)
        weights = {name: change(name, tensor).to(tensor.dtype) for name, tensor in model.state_dict().items()}
        model.save_pretrained(folder, state_dict=weights, max_shard_size=SHARD_BYTES)
        return
    shards, room, total = list[list[tuple[Path, str]]](), 0, 0
    for path, name, count in _stored(source):
        if count * dtype.itemsize > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append((path, name))
        room -= count * dtype.itemsize
        total += count * dtype.itemsize
    folder.mkdir(exist_ok=True)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else "model.safetensors"
        save_file({name: converted(name, _read(path, name)) for path, name in shard}, folder / file, {"format": "pt"})
        places |= {name: file for _, name in shard}
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), "utf-8")
