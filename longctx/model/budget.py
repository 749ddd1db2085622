"""What a search, a training run and a gate need on one device."""

from dataclasses import dataclass
from typing import Self

from torch import nn
from transformers import PreTrainedConfig

from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.search import SearchSettings
from longctx.config.sections.train import USUAL_STEPS, TrainSettings
from longctx.model import build, footprint
from longctx.model.footprint import Shape
from longctx.runtime import devices, processes
from longctx.runtime.devices import GIB

PARTS = ("weights", "gradients", "optimizer", "activations", "cache", "overhead")
_CPU_OVERHEAD = 0.45 * GIB
"""The interpreter with torch and transformers loaded."""
_GPU_OVERHEAD = 1.5 * GIB
"""The CUDA context and kernels' workspaces. An allowance: it has not been measured."""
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

    @classmethod
    def here(cls, runtime: RuntimeSettings) -> Self:
        itemsize = devices.DTYPES[devices.precision(runtime)].itemsize
        shards = processes.count() if devices.shards_weights() else 1
        return cls(devices.total_memory(), devices.on_gpu(), itemsize, shards, devices.context_parallel_size())

    @classmethod
    def gpus(cls, memory: float, runtime: RuntimeSettings) -> Self:
        return cls(memory, True, 4 if runtime.precision == "fp32" else 2)


@dataclass(frozen=True)
class Phase:
    name: str
    parts: dict[str, float]
    """Bytes."""
    flops: float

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
        return getattr(self.config, "max_position_embeddings", None) or usual

    def _phase(self, name: str, flops: float, **parts: float) -> Phase:
        fixed = _GPU_OVERHEAD if self.hardware.gpu else _CPU_OVERHEAD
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
    def _frozen_weights(self) -> int:
        return self.parameters * (self.hardware.itemsize if self.hardware.gpu else 4)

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
        return self._phase("gate", flops, weights=self._frozen_weights, activations=activations, cache=cache)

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

    def _distilling(self, settings: TrainSettings, base_window: int) -> Phase:
        """Teacher and student share all but their queries and keys, though both are loaded whole for a moment."""
        shape, row, own = self.shape, min(settings.skip_tokens, base_window), settings.distil
        layers, heads = len(shape.windows), getattr(self.config, "num_attention_heads", 1)
        mixers = 4 * layers * (shape.query + shape.key) * shape.query // heads
        kept = settings.batch_rows * (1 + 4 * own.replays) + settings.validation_rows
        records = kept * layers * row * 2 * shape.width * 4
        steps = settings.steps or (settings.tokens or 0) // (2 * row * settings.batch_rows) or USUAL_STEPS
        flops = (3 + own.replays / 2) * steps * settings.batch_rows * self._forward_flops(row, 1)
        state = {"weights": 2 * self._frozen_weights, "gradients": 2 * mixers, "optimizer": 6 * mixers}
        return self._phase("train", flops, activations=records + self._backward_bytes(row), **state)

    def training(self, settings: TrainSettings, base_window: int, target: int | None, epoch_tokens: int = 0) -> Phase:
        if settings.objective == "distil":
            return self._distilling(settings, base_window)
        short = max(settings.lengths or (base_window,)) * settings.carry_windows
        row = max(settings.real_tokens(target), short if settings.short_share else 0) if target else short
        tokens = max(row, min(row * settings.batch_rows, self.runtime.micro_batch_tokens // row * row))
        frozen = self.inner_parameters * min(1, settings.freeze_layers / len(self.shape.windows))
        frozen += (self.parameters - self.inner_parameters) * settings.freeze_embeddings
        trained = settings.lora_rank * self.adapter_width if settings.lora_rank else self.parameters - frozen
        # Autocast keeps a half-precision copy of each trained weight through the forward pass.
        weights = 4 * self.parameters + (2 * trained if self.hardware.itemsize == 2 else 0)
        total = (
            settings.tokens
            or (settings.epochs or 0) * epoch_tokens
            or (settings.steps or USUAL_STEPS) * settings.batch_rows * row
        )
        state = {"weights": weights, "gradients": 4 * trained, "optimizer": 8 * trained}
        return self._phase(
            "train",
            3 * total / row * self._forward_flops(row, row),
            activations=self._backward_bytes(tokens // self.hardware.context_shards),
            **{part: size / self.hardware.shards for part, size in state.items()},
        )
