"""`[runtime]`: how the work is done. These keys may change on a resume."""

from typing import Annotated, Literal

from pydantic import Field

from longctx.config.lengths import Count
from longctx.config.sections.base import Positive, Settings, Weight, Whole


class RuntimeSettings(Settings):
    precision: Literal["auto", "fastest", "fp32", "bf16", "fp16", "int16", "int8"] = "auto"
    """`auto` is bf16 on a GPU that has it, else fp32. `fastest` may be bf16 or int16 on a CPU. What trains is fp32."""
    frozen_weights: Literal["auto", "fp32", "bf16", "4bit"] = "auto"
    """How frozen weights are held. `auto` is `precision` on a GPU, and on a CPU keeps a large bf16 model as it is."""
    ignore_plan: bool = False
    """Start a run although its plan does not fit the device, the host's memory or the disk."""
    attention: Literal["auto", "sdpa", "flash"] = "auto"
    """`auto` takes flash-attn where it imports on CUDA, longctx's own kernel for prefill on a CPU, and else SDPA."""
    compile: bool = False
    """Run each layer through `torch.compile` in training."""
    checkpointing: bool | None = None
    """Recompute each layer in the backward pass. Unset does so when activations would pass a tenth of memory."""
    offload_activations: bool = False
    """Keep the checkpointed layer inputs in host memory. Needs a GPU."""
    offload_cache: bool = False
    """Keep the key-value cache of all but the running layer in host memory. Needs a GPU."""
    mlp_tile: Count | None = None
    """Run each MLP on this many tokens at a time in the backward pass."""
    prefill_chunk: Count = 4096
    """Tokens that go through a layer at a time in evaluation."""
    micro_batch_tokens: Count = 4096
    """Rows are stacked up to this many tokens a pass; the rest of a step is accumulated."""
    keep_freed_memory: bool = False
    """Have glibc keep up to 1 GiB that tensors free, which spares a CPU its page faults. It holds for the process."""
    workers: Whole = 0
    """Loader processes that prepare training batches."""
    pin_memory: bool = False
    """Pin batches for faster copies. Needs a GPU."""
    save_every_seconds: Weight = 30.0
    """The time between snapshots of a search, a training run or a gate."""
    save_every_steps: Positive | None = None
    """Also take a snapshot at every multiple of this many steps."""
    keep_snapshots: Annotated[int, Field(ge=2)] = 2
    """Snapshots kept for each phase, besides the best. Two let a damaged one fall back."""
