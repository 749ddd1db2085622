"""What a search, a training run and a gate need on one device."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn
from transformers import PreTrainedConfig

from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.search import SearchSettings
from longctx.config.sections.train import USUAL_STEPS, TrainSettings
from longctx.model import build, footprint, frozen
from longctx.model.footprint import Shape
from longctx.rope.geometry import text_config, window_of
from longctx.runtime import devices, processes
from longctx.runtime.devices import GIB

PARTS = ("weights", "gradients", "optimizer", "activations", "cache", "overhead")
_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "4bit": 0.5625}
_TOKENS_A_FACT = 25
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
class Phase:
    name: str
    parts: dict[str, float]
    """Bytes."""
    flops: float
    host: float = 0
    """Bytes that it keeps in host memory beside a GPU's."""
    disk: float = 0
    """Bytes of its snapshots."""

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Budget:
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

    def rewriting(self) -> Phase:
        """Loading, merging and saving, which happen in host memory."""
        size = self.stored_bytes + min(self.stored_bytes, GIB) + _CPU_OVERHEAD
        parts = {"weights": 0 if self.hardware.gpu else size - _CPU_OVERHEAD, "activations": 0}
        return replace(self._phase("save", 0, **parts), host=size)

    def _phase(self, name: str, flops: float, **parts: float) -> Phase:
        kept = devices.KEPT_WHEN_FREED * self.runtime.keep_freed_memory
        fixed = _GPU_OVERHEAD if self.hardware.gpu else _CPU_OVERHEAD + kept
        parts["overhead"] = fixed + _FRAGMENTATION * parts["activations"]
        return Phase(name, {part: parts.get(part, 0.0) for part in PARTS}, flops)

    def _forward_flops(self, length: int, scored: int) -> float:
        """The last layer's attention and the head run only where a token is scored."""
        *lower, last = self.shape.attention_flops(length)
        head = 2 * self.shape.width * self.shape.vocabulary * scored
        return 2 * self.inner_parameters * length + sum(lower) + last * scored / length + head

    def _backward_bytes(self, tokens: int) -> float:
        hardware = self.hardware
        return footprint.backward_bytes(self.config, self.runtime, tokens, hardware.itemsize, hardware.memory)

    @property
    def _frozen_weights(self) -> float:
        """The tables are never quantized."""
        inner = _BYTES[self.held_as]
        table = self.hardware.itemsize if self.held_as == "4bit" else inner
        return self.inner_parameters * inner + (self.parameters - self.inner_parameters) * table

    def scoring(self, length: int) -> Phase:
        """Perplexity of one window: each layer's keys and values are dropped when the layer ends."""
        itemsize = self.hardware.itemsize
        activations = (
            footprint.prefill_bytes(self.config, self.runtime, length, itemsize) + self.shape.logits(length) / 2
        )
        cache, flops = max(self.shape.cache(length, itemsize)), self._forward_flops(length, length)
        return self._phase("scoring", flops, weights=self._frozen_weights, activations=activations, cache=cache)

    def gate(self, length: int, trials: int) -> Phase:
        layers = self.shape.cache(length, self.hardware.itemsize)
        activations = footprint.prefill_bytes(self.config, self.runtime, length, self.hardware.itemsize)
        cache, flops = (max if self.runtime.offload_cache else sum)(layers), trials * self._forward_flops(length, 1)
        phase = self._phase("gate", flops, weights=self._frozen_weights, activations=activations, cache=cache)
        return replace(phase, host=sum(layers) - cache)

    def search(self, settings: SearchSettings, span: int) -> Phase:
        """The compute is an upper bound: it takes no account of early stopping or a time budget."""
        real, (_, mutations, crossovers) = settings.real_tokens(span), settings.brood
        longest = span if settings.confirm else real
        parts, passes = self.scoring(longest).parts, settings.windows * (mutations + crossovers)
        activations, cache = parts["activations"], parts["cache"]
        if settings.strategy == "memetic" and settings.gradient_steps:
            passes += 3 * settings.elites * settings.gradient_steps
            backward = self._backward_bytes(
                max(real * settings.rows, span * bool(settings.polish_steps or settings.minutes))
            )
            if activations + cache < backward < self.hardware.memory - parts["weights"]:  # else it evolves without them
                activations, cache = backward, 0
        passes *= settings.generations + 1
        if settings.strategy == "memetic" and real < longest:  # the best baseline is refined
            passes += 6 * settings.gradient_steps
        flops = settings.rows * passes * self._forward_flops(real, settings.positions or real)
        comparing = 6 * settings.select_windows + 5 * settings.report_windows + 3 * (settings.polish_steps or 0)
        flops += comparing * self._forward_flops(longest, min(longest, settings.confirm_positions))
        return self._phase("search", flops, weights=parts["weights"], activations=activations, cache=cache)

    def mixer_parameters(self) -> int:
        shape, heads = self.shape, getattr(text_config(self.config), "num_attention_heads", 1)
        return len(shape.windows) * (shape.query + shape.key) * shape.query // heads

    def _distilling(self, settings: TrainSettings, base_window: int) -> Phase:
        """One model is both teacher and student. Most of the rest is the recorded rows."""
        shape, row, own = self.shape, min(settings.skip_tokens, base_window), settings.distil
        layers, mixers = len(shape.windows), 4 * self.mixer_parameters()
        steps = settings.steps or (settings.tokens or 0) // (3 * row * settings.batch_rows) or USUAL_STEPS
        rows = min(own.text_rows, steps) + min(own.drill_rows, steps)
        recorded = (rows + 2 * settings.validation_rows) * row * 2 * layers * (shape.query + 2 * shape.key)
        quiz = max(_TOKENS_A_FACT * own.drills, 1)
        transfer = 6 * layers * (row / 8) * shape.query * 14 * row
        step = transfer + (2 - own.drill_from) * self._forward_flops(quiz, quiz // 6)
        flops = steps * settings.batch_rows * step + own.rounds(steps) * rows * self._forward_flops(row, 1)
        tokens = max(quiz, row // 2)  # calibration takes half a row through a backward pass, with all its logits
        activations = shape.saved_by_all(tokens) * self.hardware.itemsize + 4 * 4 * tokens * shape.vocabulary
        state = {"weights": self._frozen_weights + 4 * mixers, "gradients": mixers, "optimizer": 3 * mixers}
        phase = self._phase("train", flops, activations=activations, cache=recorded, **state)
        return replace(phase, disk=7 * mixers * self._snapshots(settings, steps))

    def _snapshots(self, settings: TrainSettings, steps: float) -> float:
        has_best = (settings.patience or settings.weights == "best") and steps > settings.validate_every
        return min(self.runtime.keep_snapshots, steps) + bool(has_best)

    def trained_bytes(self, settings: TrainSettings) -> float:
        """Of the checkpoint that such training writes."""
        if settings.objective == "distil":
            return self.stored_bytes
        return self._frozen_weights if settings.lora_rank and self.held_as == "bf16" else 4 * self.parameters

    def training(self, settings: TrainSettings, base_window: int, target: int | None, epoch_tokens: int = 0) -> Phase:
        if settings.objective == "distil":
            return self._distilling(settings, base_window)
        short = max(settings.lengths or (base_window,)) * settings.carry_windows
        row = max(settings.real_tokens(target), short if settings.short_share else 0) if target else short
        tokens = max(row, min(row * settings.batch_rows, self.runtime.micro_batch_tokens // row * row))
        fixed = self.inner_parameters * min(1, settings.freeze_layers / len(self.shape.windows))
        fixed += (self.parameters - self.inner_parameters) * settings.freeze_embeddings
        trained = settings.lora_rank * self.adapter_width if settings.lora_rank else self.parameters - fixed
        # Autocast keeps a half-precision copy of each trained weight through the forward pass.
        narrow = settings.lora_rank and self.hardware.shards == 1 and self.held_as in ("bf16", "4bit")
        weights = (2 * self.parameters + 4 * trained if narrow else 4 * self.parameters) + (
            2 * trained if self.hardware.itemsize == 2 else 0
        )
        total = (
            settings.tokens
            or (settings.epochs or 0) * epoch_tokens
            or (settings.steps or USUAL_STEPS) * settings.batch_rows * row
        )
        state = {"weights": weights, "gradients": 4 * trained, "optimizer": 8 * trained}
        phase = self._phase(
            "train",
            3 * total / row * self._forward_flops(row, row),
            activations=self._backward_bytes(tokens // self.hardware.context_shards),
            **{part: size / self.hardware.shards for part, size in state.items()},
        )
        offloaded = len(self.shape.windows) * tokens * self.shape.width * 4 * self.runtime.offload_activations
        snapshots = 12 * trained * self._snapshots(settings, total / row / settings.batch_rows)
        return replace(phase, host=self.trained_bytes(settings) * self.hardware.shards + offloaded, disk=snapshots)
