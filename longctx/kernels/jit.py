"""Compiles LLVM IR in this process, and runs it on torch's own threads."""

import ctypes
import functools
import platform
import threading
from collections.abc import Sequence
from typing import Any

_lock = threading.Lock()


@functools.cache
def _parallel() -> Any:
    """OpenMP's entry point, from the runtime that torch has loaded. Threads of our own would compete with its."""
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@functools.cache
def obstacle() -> str | None:
    """Why no kernel can run here."""
    if platform.machine() != "x86_64":
        return "the CPU is not x86-64"
    if _parallel() is None:
        return "this build of torch has no OpenMP"
    try:
        import llvmlite.binding  # noqa: F401
    except (ImportError, OSError):
        return "llvmlite does not import"
    return None


@functools.cache
def host_features() -> frozenset[str]:
    import llvmlite.binding as llvm

    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def _optimised(source: str, features: Sequence[str]) -> tuple[Any, Any]:
    """The module, and the machine that it is for. No CPU model is named, so the features alone decide the code."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    wanted = ",".join(f"+{name}" for name in features)
    machine = llvm.Target.from_default_triple().create_target_machine(features=wanted, opt=2, jit=True)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module, machine


def assembly(source: str, features: Sequence[str]) -> str:
    with _lock:
        module, machine = _optimised(source, features)
        return machine.emit_assembly(module)


class Compiled:
    """A function `void name(ptr)`."""

    def __init__(self, source: str, name: str, features: Sequence[str]) -> None:
        import llvmlite.binding as llvm

        with _lock:
            self._engine = llvm.create_mcjit_compiler(*_optimised(source, features))  # it owns the machine code
            self._engine.finalize_object()
            self._address = self._engine.get_function_address(name)

    def run(self, argument: ctypes.Array, threads: int) -> None:
        """Call it once on each thread, without the GIL, and wait for all."""
        _parallel()(self._address, argument, threads, 0)
