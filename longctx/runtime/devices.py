"""What the hardware can do. A setting that it cannot honour is refused, never ignored."""

import ctypes
import functools
import gc
import os
import platform
import resource
import shutil
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState

from longctx import kernels
from longctx.config.sections.runtime import RuntimeSettings
from longctx.errors import LongctxError, first_line
from longctx.runtime import processes

First = TypeVar("First")
Second = TypeVar("Second")

GIB = 1024**3
KEPT_WHEN_FREED = GIB
_WORTH_ROUNDING = 1.5
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_INTEGERS = {"fastest": torch.int16, "int16": torch.int16, "int8": torch.int8}


def device() -> torch.device:
    found: torch.device = processes.state().device
    return found if found.type == "cuda" else torch.device("cpu")


def on_gpu() -> bool:
    return device().type == "cuda"


@functools.cache
def _fastest_on_cpu() -> str:
    """bf16 is several times as fast as fp32 on a CPU that has it, and several times as slow on one that emulates it."""
    seconds = {}
    for name in ("fp32", "bf16"):
        matrix = torch.ones(768, 768, dtype=DTYPES[name])
        seconds[name] = min(timeit.repeat(functools.partial(torch.mm, matrix, matrix), number=1, repeat=5))
    return processes.gather("bf16" if seconds["fp32"] > _WORTH_ROUNDING * seconds["bf16"] else "fp32")[0]


def precision(settings: RuntimeSettings) -> str:
    if settings.precision in DTYPES:
        return settings.precision
    if settings.precision == "fastest" and not on_gpu():
        return _fastest_on_cpu()
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launched in DTYPES:
        return launched
    return "bf16" if on_gpu() and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def attention_integers(settings: RuntimeSettings) -> torch.dtype | None:
    """The narrowest that long attention rounds to, if it takes an integer kernel. All else is then in fp32."""
    wanted = settings.precision in _INTEGERS and settings.attention == "auto" and not on_gpu()
    suited = kernels.prefers_int16 if settings.precision == "fastest" else kernels.in_integers
    taken = wanted and precision(settings) == "fp32" and suited()
    return _INTEGERS[settings.precision] if taken else None


def chosen_precision(settings: RuntimeSettings) -> str:
    """The value of `runtime.precision` that names what these settings come to here."""
    integers = attention_integers(settings)
    return f"int{torch.iinfo(integers).bits}" if integers else precision(settings)


@functools.cache
def _import_flash() -> Callable[..., torch.Tensor] | str:
    try:
        from flash_attn import flash_attn_func
    except Exception as error:  # a build for another torch fails with any kind of error
        return f"flash-attn does not import: {first_line(error)}"
    return flash_attn_func


def flash_attention(settings: RuntimeSettings) -> Callable[..., torch.Tensor] | str:
    """flash-attn's kernel, or the reason that SDPA runs instead."""
    if settings.attention == "sdpa":
        return "as set"
    if not on_gpu():
        return "flash-attn needs a CUDA device"
    return "flash-attn needs bf16 or fp16" if precision(settings) == "fp32" else _import_flash()


def why_no_gpu() -> str:
    """Empty if a GPU is in use, or if nothing suggests that there is one."""
    if on_gpu():
        return ""
    if sys.platform == "darwin":
        return "longctx has no support for Apple's GPUs"
    if not (torch.version.cuda or torch.version.hip):
        return "this build of torch has no CUDA; install one that has" if shutil.which("nvidia-smi") else ""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        advice = f"; update it, or install a torch for an older CUDA than {torch.version.cuda}"
        return first_line(error).split(". ")[0].rstrip(".") + advice * ("too old" in str(error))
    return "the launcher asks for the CPU"


def check(settings: RuntimeSettings) -> str:
    """Refuse what cannot run here, and describe what will."""
    flash = flash_attention(settings)
    if settings.attention == "flash" and isinstance(flash, str):
        raise LongctxError(f"runtime.attention is flash, but {flash}. Set it to auto.")
    needs_gpu = {
        "runtime.precision=fp16": precision(settings) == "fp16",
        "runtime.offload_activations": settings.offload_activations,
        "runtime.offload_cache": settings.offload_cache,
        "runtime.pin_memory": settings.pin_memory,
        "Context parallelism": context_parallel_size() > 1,
    }
    for name, asked in needs_gpu.items():
        if asked and not on_gpu():
            raise LongctxError(f"{name} needs a CUDA device, and this process has none. Turn it off to use the CPU.")
    fsdp2 = shards_weights() and os.environ.get("FSDP_VERSION") == "2"
    if (shards_weights() or needs_gpu["Context parallelism"]) and not (fsdp2 and processes.count() > 1):
        raise LongctxError("Sharding and context parallelism need FSDP version 2 and several processes. See launch/.")
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise LongctxError("DeepSpeed is not supported. Launch with DDP or FSDP2; see launch/.")
    if settings.offload_activations and settings.checkpointing is False:
        raise LongctxError("runtime.offload_activations needs runtime.checkpointing, which is set to false.")
    name = torch.cuda.get_device_name(device()) if on_gpu() else f"CPU, {torch.get_num_threads()} threads"
    attention = f"SDPA ({flash})" if isinstance(flash, str) else "flash-attn"
    if settings.attention == "auto" and not on_gpu():
        attention = kernels.describe(*(chosen_precision(settings) == name for name in ("bf16", "int16", "int8")))
    reason = f". No GPU is used: {why}" if (why := why_no_gpu()) else ""
    return f"{processes.count()} x {name}; {precision(settings)}; attention by {attention}{reason}"


def shards_weights() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def receives_shards() -> bool:
    """FSDP sends this process its shards from the first, so it need not load the weights."""
    sent = os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() == "true"
    return shards_weights() and sent and not processes.is_main()


def context_parallel_size() -> int:
    return int(os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "1"))


def new_accelerator(settings: RuntimeSettings, **options: Any) -> Accelerator:
    """An Accelerator with nothing prepared. Each phase has its own, so its snapshots hold only its own state."""
    # These are the only private names of Accelerate that longctx uses. The precision lives in a process-wide
    # singleton, and a program may run recipes that differ in it.
    AcceleratorState._reset_state()
    if shards_weights():
        # Accelerate turns FSDP on only from this type, which the phase before has overwritten. It serves gloo too.
        processes.state()._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    mixed = precision(settings).replace("fp32", "no")
    return Accelerator(cpu=not on_gpu(), mixed_precision=mixed, **options)


@functools.cache
def total_memory() -> int:
    """Bytes on this process's device, within a container's limit."""
    if on_gpu():
        return int(torch.cuda.get_device_properties(device()).total_memory)
    return host_memory()


def host_memory() -> int:
    cgroup = Path("/sys/fs/cgroup/memory.max")
    limit = cgroup.read_text().strip() if cgroup.exists() else "max"
    return int(min(psutil.virtual_memory().total, float("inf") if limit == "max" else int(limit)))


@functools.cache
def cpu_flops() -> float:
    """Of a large matrix product, each second."""
    matrix = torch.ones(1024, 1024, dtype=DTYPES["fp32"])
    return 2 * 1024**3 / min(timeit.repeat(functools.partial(torch.mm, matrix, matrix), number=1, repeat=2))


def peak_memory() -> int:
    if on_gpu():
        return torch.cuda.max_memory_allocated(device())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def usage() -> dict[str, float]:
    figures = {"peak_memory_gib": round(peak_memory() / GIB, 3)}
    if on_gpu():
        with suppress(Exception):  # NVML has its own errors, and some containers and MIG slices do not offer it
            figures["gpu_utilization"] = torch.cuda.utilization(device())
    return figures


def keep_freed_memory() -> None:
    """For the rest of this process, have glibc keep the blocks that tensors free.

    By default it hands them back, and the next layer then pays a page fault for every 4 KiB of them.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, KEPT_WHEN_FREED)
        mallopt(_MMAP_THRESHOLD, 2**25)  # the most that it accepts


def sharing_threads(*works: Callable[[], Any]) -> list[Any]:
    """On a CPU the works run at once, each on its share of the threads, and take denormal numbers for zero."""
    threads, gradients = torch.get_num_threads(), torch.is_grad_enabled()
    if on_gpu() or threads == 1:
        return [work() for work in works]

    def alone(work: Callable[[], Any]) -> Any:
        torch.set_num_threads(max(1, threads // len(works)))
        torch.set_flush_denormal(True)  # for this thread only. A softmax makes many, and products with them are slow
        with torch.set_grad_enabled(gradients):
            return work()

    try:
        with ThreadPoolExecutor(len(works)) as pool:
            return list(pool.map(alone, works))
    finally:
        torch.set_num_threads(threads)


def side_by_side(first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """For works whose operations are so small that they hardly gain from more than one thread."""
    one, other = sharing_threads(first, second)
    return one, other


def release_memory() -> None:
    """After a model is dropped. Its patched modules refer to themselves, so only a collection frees it."""
    gc.collect()
    if on_gpu():
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _settle_math_kernels() -> None:
    """MKL picks each kernel on its first call. If threads race there, one may get a coarse kernel (pytorch#188792).

    That would make a resumed run differ from an unbroken one. A single element is computed on one thread.
    """
    for dtype in (torch.float32, torch.float64):
        for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
            function(torch.ones(1, dtype=dtype, device="cpu"))


_settle_math_kernels()
