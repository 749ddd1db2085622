"""The memory that a search, a training run and a gate need on one device."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn
from transformers import PreTrainedConfig

from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.search import SearchSettings
from longctx.config.sections.train import TrainSettings
from longctx.distil.dataset import haystack_tokens
from longctx.distil.losses import MOST_KEPT_PAIRS
from longctx.model import build, footprint, frozen
from longctx.model.footprint import Shape
from longctx.rope.geometry import text_config, window_of
from longctx.runtime import devices, processes
from longctx.runtime.devices import GIB

PARTS = ("weights", "gradients", "optimizer", "activations", "cache", "overhead")
_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "4bit": 0.5625}
_TOKENS_A_FACT, _SCORED_A_FACT = 40, 5
"""In the longest of a stage's drills, which sets its peak: a fact with its question, and the answer's scored start."""
_CPU_OVERHEAD = 0.45 * GIB
"""The interpreter with torch and transformers loaded."""
_GPU_OVERHEAD = 1.5 * GIB
"""The CUDA context and kernels' workspaces. An allowance: it has not been measured."""
_GPU_FLOPS = 1.5e14
"""About half of an A100's peak in bf16. An allowance too."""
_CPU_EFFICIENCY = 0.7
"""A model's pass beside a bare matrix product."""
_FRAGMENTATION = 0.1
"""What the allocator holds beyond the activations in use."""


@dataclass(frozen=True)
class Hardware:
    memory: float
    gpu: bool
    itemsize: int
    shards: int = 1
    """Devices that FSDP2 spreads the training state over."""
    context_shards: int = 1
    flops: float = _GPU_FLOPS
    """Each second."""

    @classmethod
    def here(cls, runtime: RuntimeSettings) -> Self:
        itemsize = devices.DTYPES[devices.precision(runtime)].itemsize
        shards = processes.count() if devices.shards_weights() else 1
        flops = _GPU_FLOPS if devices.on_gpu() else _CPU_EFFICIENCY * devices.cpu_flops()
        return cls(devices.total_memory(), devices.on_gpu(), itemsize, shards, devices.context_parallel_size(), flops)

    @classmethod
    def gpus(cls, memory: float, runtime: RuntimeSettings) -> Self:
        return cls(memory, True, 4 if runtime.precision == "fp32" else 2)


@dataclass(frozen=True)
class PhaseEstimate:
    name: str
    parts: dict[str, float]
    """Bytes."""
    flops: float = 0
    host: float = 0
    """Bytes that it keeps in host memory beside a GPU's."""
    disk: float = 0
    """Bytes of its snapshots."""
    seconds: float = 0
    """If they do not follow from `flops` and the device's one rate."""

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class MemoryModel:
    config: PreTrainedConfig
    runtime: RuntimeSettings
    hardware: Hardware
    parameters: int
    inner_parameters: int
    adapter_width: int
    """LoRA's parameters for each unit of rank."""

    @classmethod
    def of(cls, config: PreTrainedConfig, runtime: RuntimeSettings, hardware: Hardware) -> Self:
        model = build.skeleton(config)
        linears = [m for m in model.modules() if isinstance(m, nn.Linear) and m is not model.get_output_embeddings()]
        return cls(config, runtime, hardware, *build.parameter_counts(model), sum(sum(m.weight.shape) for m in linears))

    @property
    def shape(self) -> Shape:
        return Shape.of(self.config)

    def base_window(self, usual: int) -> int:
        return window_of(self.config) or usual

    @property
    def held_as(self) -> str:
        return frozen.held_as(self.config, self.runtime, self.parameters, self.hardware.gpu)

    @property
    def stored_bytes(self) -> int:
        """Of the weights in the base's own precision."""
        return self.parameters * (self.config.dtype or torch.float32).itemsize

    def exporting(self, weights: float) -> float:
        """The host memory of an export of so many bytes.

        Its check loads them in a second process, and widens the tables and one layer to fp32 if they are narrower.
        """
        widened = self.parameters - self.inner_parameters + self.inner_parameters / len(self.shape.windows)
        beside = max(min(2 * weights, GIB), 4 * widened * (weights < 4 * self.parameters))
        return weights + beside + 2 * _CPU_OVERHEAD

    def rewriting(self) -> PhaseEstimate:
        """Loading, merging and saving, which happen in host memory."""
        size = self.stored_bytes + min(self.stored_bytes, GIB) + _CPU_OVERHEAD
        parts = {"weights": 0 if self.hardware.gpu else size - _CPU_OVERHEAD, "activations": 0}
        return replace(self._phase("save", **parts), host=size)

    def _phase(self, name: str, **parts: float) -> PhaseEstimate:
        freed = parts["activations"] + parts.get("cache", 0)  # the allocator can keep no more than was in use
        kept = min(devices.KEPT_WHEN_FREED, freed) * self.runtime.keep_freed_memory
        fixed = _GPU_OVERHEAD if self.hardware.gpu else _CPU_OVERHEAD + kept
        parts["overhead"] = fixed + _FRAGMENTATION * parts["activations"]
        return PhaseEstimate(name, {part: parts.get(part, 0.0) for part in PARTS})

    def _backward_bytes(self, tokens: int) -> float:
        hardware = self.hardware
        return footprint.backward_bytes(self.config, self.runtime, tokens, hardware.itemsize, hardware.memory)

    @property
    def _frozen_weights(self) -> float:
        """The tables are never quantized."""
        inner = _BYTES[self.held_as]
        table = self.hardware.itemsize if self.held_as == "4bit" else inner
        return self.inner_parameters * inner + (self.parameters - self.inner_parameters) * table

    @property
    def _cache_itemsize(self) -> int:
        """A CPU keeps keys and values in fp32 at any precision."""
        return self.hardware.itemsize if self.hardware.gpu else 4

    def scoring(self, length: int) -> PhaseEstimate:
        """Perplexity of one window: each layer's keys and values are dropped when the layer ends."""
        itemsize = self.hardware.itemsize
        activations = (
            footprint.prefill_bytes(self.config, self.runtime, length, itemsize) + self.shape.logits(length) / 2
        )
        cache = max(self.shape.cache(length, self._cache_itemsize))
        return self._phase("scoring", weights=self._frozen_weights, activations=activations, cache=cache)

    def gate(self, length: int) -> PhaseEstimate:
        layers = self.shape.cache(length, self._cache_itemsize)
        activations = footprint.prefill_bytes(self.config, self.runtime, length, self.hardware.itemsize)
        cache = (max if self.runtime.offload_cache else sum)(layers)
        phase = self._phase("gate", weights=self._frozen_weights, activations=activations, cache=cache)
        return replace(phase, host=sum(layers) - cache)

    def search(self, settings: SearchSettings, span: int) -> PhaseEstimate:
        real = settings.real_tokens(span)
        parts = self.scoring(span if settings.confirm else real).parts
        activations, cache = parts["activations"], parts["cache"]
        if settings.strategy == "memetic" and settings.gradient_steps:
            backward = self._backward_bytes(
                max(real * settings.rows, span * bool(settings.polish_steps or settings.minutes))
            )
            if activations + cache < backward < self.hardware.memory - parts["weights"]:  # else it evolves without them
                activations, cache = backward, 0
        return self._phase("search", weights=parts["weights"], activations=activations, cache=cache)

    @property
    def _heads(self) -> int:
        return getattr(text_config(self.config), "num_attention_heads", 1)

    def adapter_parameters(self) -> int:
        shape = self.shape
        return len(shape.windows) * (shape.query + shape.key) * shape.query // self._heads

    def _distilling(self, settings: TrainSettings, base_window: int) -> PhaseEstimate:
        """One model is both teacher and student. Most of the rest is the recorded rows."""
        shape, row, own = self.shape, min(settings.skip_tokens, base_window), settings.distil.for_window(base_window)
        layers, adapters = len(shape.windows), 4 * self.adapter_parameters()
        steps = settings.step_count(3 * row)
        haystack = haystack_tokens(row, own.haystack_scale, settings.distil.teacher_window(base_window))
        rows = min(own.text_rows, steps) + min(own.drill_rows, steps) * haystack / row
        recorded = (rows + 1.5 * settings.validation_rows) * row * 2 * layers * (shape.query + 2 * shape.key)
        drill = _TOKENS_A_FACT * own.drills
        # A backward pass's tokens, those of them that need logits, and the attention weights held for each head.
        calibration = row // 2, row // 2, 0
        pairs = drill * (drill + haystack)
        copies = 3 if pairs > MOST_KEPT_PAIRS else (1 - own.drill_from) * layers  # one layer's, with two gradients
        step = drill + row // 10, _SCORED_A_FACT * own.drills + row // 10, copies * pairs
        activations = max(
            shape.saved_by_all(tokens) * self.hardware.itemsize
            + 4 * (4 * scored * shape.vocabulary + self._heads * held)
            for tokens, scored, held in (calibration, step)
        )
        state = {"weights": self._frozen_weights + 3 * adapters, "gradients": adapters, "optimizer": 3 * adapters}
        phase = self._phase("train", activations=activations, cache=recorded, **state)
        return replace(phase, disk=6 * adapters * self._snapshots(settings, steps))

    def _snapshots(self, settings: TrainSettings, steps: float) -> float:
        has_best = (settings.patience or settings.weights == "best") and steps > settings.validate_every
        return min(self.runtime.keep_snapshots, steps) + bool(has_best)

    def trained_bytes(self, settings: TrainSettings) -> float:
        """Of the checkpoint that such training writes."""
        if settings.objective == "distil":
            return self.stored_bytes
        return self._frozen_weights if settings.lora_rank and self.held_as == "bf16" else 4 * self.parameters

    def training(
        self, settings: TrainSettings, base_window: int, target: int | None, epoch_tokens: int = 0
    ) -> PhaseEstimate:
        if settings.objective == "distil":
            return self._distilling(settings, base_window)
        row = settings.row_tokens(base_window, target)
        tokens = max(row, min(row * settings.batch_rows, self.runtime.micro_batch_tokens // row * row))
        fixed = self.inner_parameters * min(1, settings.freeze_layers / len(self.shape.windows))
        fixed += (self.parameters - self.inner_parameters) * settings.freeze_embeddings
        trained = settings.lora_rank * self.adapter_width if settings.lora_rank else self.parameters - fixed
        # Autocast keeps a half-precision copy of each trained weight through the forward pass.
        narrow = settings.lora_rank and self.hardware.shards == 1 and self.held_as in ("bf16", "4bit")
        weights = (2 * self.parameters + 4 * trained if narrow else 4 * self.parameters) + (
            2 * trained if self.hardware.itemsize == 2 else 0
        )
        state = {"weights": weights, "gradients": 4 * trained, "optimizer": 8 * trained}
        phase = self._phase(
            "train",
            activations=self._backward_bytes(tokens // self.hardware.context_shards),
            **{part: size / self.hardware.shards for part, size in state.items()},
        )
        offloaded = len(self.shape.windows) * tokens * self.shape.width * 4 * self.runtime.offload_activations
        snapshots = 12 * trained * self._snapshots(settings, settings.step_count(row, epoch_tokens))
        return replace(phase, host=self.trained_bytes(settings) * self.hardware.shards + offloaded, disk=snapshots)
