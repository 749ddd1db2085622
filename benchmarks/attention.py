"""Prefill attention on the CPU: longctx's kernel beside torch's SDPA, ONNX Runtime and llama.cpp.

    python benchmarks/attention.py --tokens 8192

The peers are `pip install onnx onnxruntime`, and llama.cpp's `libggml-cpu.so`, found beside `llama-server` or named by
`--ggml`. One that is missing is skipped. `causal` is a whole sequence. `cached` is a chunk of queries on earlier keys,
with no mask, which is nearly all of a long prefill.
"""

import argparse
import ctypes
import functools
import importlib.util
import math
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from common import hardware, print_table
from torch import Tensor

from longctx import kernels
from longctx.kernels import targets

Contender = tuple[str, Callable[[], Tensor]]
"""A name, and a call that gives [1, heads, queries, width]."""


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Iterator[Contender]:
    for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        if name == "fp32" or targets.AVX512_BF16 in targets.available():  # elsewhere bf16 is emulated
            x = [each.to(dtype) for each in (q, k, v)]
            yield f"SDPA, {name}", lambda x=x: F.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True)


def longctx(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Iterator[Contender]:
    def run(target: targets.Target) -> Tensor:
        with mock.patch.object(targets, "fastest", lambda _bf16: target):
            return kernels.attention(q, k, v, causal, q.shape[3] ** -0.5)[0]

    for target in targets.available():
        yield f"longctx, {target.name}", functools.partial(run, target)


def onnx_runtime(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Iterator[Contender]:
    """Both of its fused operators. `MultiHeadAttention` has no groups, so its keys are repeated before the timing."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        return print("ONNX Runtime is not installed.")
    import onnxruntime
    from onnx import helper

    heads, key_heads, keys = q.shape[1], k.shape[1], k.shape[2]

    def contender(operator: str, inputs: list[Tensor | None], outputs: int, **attributes: int) -> Contender:
        feed = {f"in{n}": x.numpy() for n, x in enumerate(inputs) if x is not None}
        names = ["" if x is None else f"in{n}" for n, x in enumerate(inputs)], [f"out{n}" for n in range(outputs)]
        node = helper.make_node(operator, *names, domain="com.microsoft", num_heads=heads, **attributes)
        given = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()
        ]
        graph = helper.make_graph([node], operator, given, list(map(helper.make_empty_tensor_value_info, names[1])))
        sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
        model = helper.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString()
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

        def run() -> Tensor:
            return torch.from_numpy(session.run(["out0"], feed)[0]).unflatten(2, (heads, -1)).transpose(1, 2)

        return f"ONNX Runtime {onnxruntime.__version__}, {operator}, fp32", run

    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))  # [1, tokens, heads, width]
    if causal:
        lengths = torch.tensor([keys - 1], dtype=torch.int32), torch.tensor(keys, dtype=torch.int32)
        inputs = [q.flatten(2), k.flatten(2), v.flatten(2), None, None, *lengths]
        yield contender("GroupQueryAttention", inputs, 3, kv_num_heads=key_heads)
    else:
        repeated = (x.repeat_interleave(heads // key_heads, 2) for x in (k, v))
        yield contender("MultiHeadAttention", [x.flatten(2) for x in (q, *repeated)], 1)


class GgmlMemory(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


def installed_ggml() -> Path | None:
    server = shutil.which("llama-server")
    folders = [Path(server).resolve().parent / folder for folder in (".", "../lib")] if server else []
    return next(filter(Path.exists, (folder / "libggml-cpu.so" for folder in folders)), None)


def llama_cpp(path: Path | None, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Iterator[Contender]:
    """Its flash attention operator alone, with the cache in its default fp16 and in fp32."""
    if path is None:
        return print("llama.cpp's libggml-cpu.so is not installed.")
    library, pointer = ctypes.CDLL(str(path)), ctypes.c_void_p

    def ggml(name: str, *arguments: object) -> ctypes.c_void_p:
        function = getattr(library, f"ggml_{name}")
        function.restype = pointer
        return pointer(function(*arguments))

    def tensor(context: ctypes.c_void_p, x: Tensor) -> ctypes.c_void_p:
        made = ggml("new_tensor_4d", context, int(x.dtype == torch.float16), *map(ctypes.c_int64, reversed(x.shape)))
        x = x.contiguous()
        ctypes.memmove(ggml("get_data", made), x.data_ptr(), x.nbytes)
        return made

    build = next((name for name in ("avx512", "avx2") if getattr(library, f"ggml_cpu_has_{name}")()), "no AVX2")
    mask = torch.full((1, 1, q.shape[2], k.shape[2]), -math.inf, dtype=torch.float16).triu_(1) if causal else None
    for name, dtype in {"fp16": torch.float16, "fp32": torch.float32}.items():
        context = ggml("init", GgmlMemory(4 * q.nbytes + 2 * k.nbytes + (mask.nbytes if causal else 0) + 2**28))
        inputs = [None if x is None else tensor(context, x) for x in (q, k.to(dtype), v.to(dtype), mask)]
        result = ggml("flash_attn_ext", context, *inputs, *map(ctypes.c_float, (q.shape[3] ** -0.5, 0, 0)))
        graph = ggml("new_graph", context)
        ggml("build_forward_expand", graph, result)

        def run(context: object = context, graph: object = graph, result: object = result) -> Tensor:
            ggml("graph_compute_with_ctx", context, graph, torch.get_num_threads())
            numbers = (ctypes.c_float * q.numel()).from_address(ggml("get_data", result).value)
            return torch.frombuffer(numbers, dtype=torch.float32).view(q.transpose(1, 2).shape).transpose(1, 2)

        yield f"llama.cpp built with {build.replace('avx', 'AVX')}, {name} cache", run


def race(q: Tensor, k: Tensor, v: Tensor, causal: bool, args: argparse.Namespace) -> list[list[str]]:
    """They take turns, so that a busy moment does not fall on one of them."""
    clock = time.process_time if args.threads == 1 else time.perf_counter
    peers = sdpa, onnx_runtime, functools.partial(llama_cpp, args.ggml), longctx
    contenders = dict(each for peer in peers for each in peer(q, k, v, causal))
    exact, seconds = contenders["SDPA, fp32"](), dict.fromkeys(contenders, math.inf)
    errors = {name: float((run().float() - exact).norm() / exact.norm()) for name, run in contenders.items()}
    for _ in range(args.repeats):
        for name, run in contenders.items():
            start = clock()
            run()
            seconds[name] = min(seconds[name], clock() - start)
    work = (2 if causal else 4) * q.numel() * k.shape[2] / 1e9
    return [
        [name, f"{work / taken:.0f}", f"{seconds['SDPA, fp32'] / taken:.2f}", f"{errors[name]:.0e}"]
        for name, taken in seconds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"tokens": 8192, "chunk": 2048, "heads": 9, "key-heads": 3, "width": 64, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="with 1, the clock is CPU time")
    parser.add_argument("--ggml", type=Path, default=installed_ggml(), help="llama.cpp's libggml-cpu.so")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(hardware())
    q, k, v = (torch.randn(1, heads, args.tokens, args.width) for heads in (args.heads, args.key_heads, args.key_heads))
    for case, queries in {"causal": q, "cached": q[:, :, : args.chunk].contiguous()}.items():
        rows = race(queries, k, v, case == "causal", args)
        print_table([f"{case}, {args.tokens:,} keys", "GFLOPS", "Speed over SDPA in fp32", "Error"], rows)


if __name__ == "__main__":
    main()
