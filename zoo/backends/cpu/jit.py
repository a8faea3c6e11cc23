"""From LLVM's assembly language to machine code in this process, which XLA can call by name."""

import ctypes
import functools
import hashlib
import string
import sys
import threading
from importlib import resources
from typing import Any

import jax

from zoo.backends.cache import cached
from zoo.backends.cpu.machine import Machine, architecture, host, threads

# Part of every cached kernel's name. Raise it when this file would make other code from the same text.
_VERSION = 1

_lock = threading.RLock()
_loaded: set[str] = set()


class _Team(ctypes.Structure):
    """OpenMP's threads, which run the kernels that the thread `lender` launches, in place of XLA's.

    It is `%Team` in runtime.ll.
    """

    _fields_ = (
        ("lender", ctypes.c_uint64),
        *((name, ctypes.c_void_p) for name in ("GOMP_parallel", "fegetenv", "fesetenv")),
        ("settings", ctypes.c_uint64 * 8),
    )


team = _Team()


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm  # only when a kernel is compiled: it loads a large library

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _triple(machine: Machine) -> str:
    is_host = machine.architecture == architecture()
    return _llvm().get_process_triple() if is_host else f"{machine.architecture}-unknown-linux-gnu"


def _new_target(machine: Machine, effort: int = 2) -> Any:
    target = _llvm().Target.from_triple(_triple(machine))
    return target.create_target_machine(machine.cpu, opt=effort, codemodel="jitdefault", jit=True)


_target = functools.cache(_new_target)


def _tidied(text: str, machine: Machine) -> Any:
    """The loops are vector code already, so a few of LLVM's passes do what its hundreds would."""
    llvm, target = _llvm(), _target(machine)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # variables into registers
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()  # a loop's test to its end
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module


def assembly(text: str, machine: Machine) -> str:
    with _lock:
        return _target(machine).emit_assembly(_tidied(text, machine))


def object_code(text: str, machine: Machine, effort: int = 2) -> bytes:
    with _lock:
        return _target(machine, effort).emit_object(_tidied(text, machine))


def runtime(processor: str, platform: str = sys.platform) -> str:
    return string.Template(resources.files(__package__).joinpath("runtime.ll").read_text("utf-8")).substitute(
        YIELD="SwitchToThread" if platform == "win32" else "sched_yield",
        THREAD_ID="GetCurrentThreadId" if platform == "win32" else "pthread_self",
        PAUSE="llvm.x86.sse2.pause()" if processor == "x86_64" else "llvm.aarch64.isb(i32 15)",
        ON_LINUX="" if platform == "linux" else ";",
    )


def _name(text: str, machine: Machine) -> str:
    key = repr((_VERSION, _llvm().llvm_version_info, _triple(machine), machine.cpu, text))
    return "zoo_" + hashlib.sha256(key.encode()).hexdigest()[:32]


def _add(engine: Any, name: str, text: str, machine: Machine, effort: int = 2) -> None:
    engine.add_object_file(
        _llvm().ObjectFileRef.from_data(cached(name, lambda: object_code(text, machine, effort)))
    )
    engine.finalize_object()


@functools.cache
def _engine() -> Any:
    """What holds all machine code, for as long as the process lasts."""
    machine, text = host(), runtime(architecture())
    engine = _llvm().create_mcjit_compiler(_llvm().parse_assembly(""), _new_target(machine))
    _add(engine, _name(text, machine), text, machine, effort=0)  # quick to compile, and never hot
    ctypes.c_void_p.from_address(engine.get_global_value_address("zoo_team")).value = ctypes.addressof(team)
    return engine


def load(text: str, machine: Machine) -> str:
    """Make a module's handler known to XLA, and give its name."""
    with _lock:
        name, engine = _name(text, machine), _engine()
        ctypes.c_int64.from_address(engine.get_global_value_address("zoo_threads")).value = threads()
        if name not in _loaded:
            _add(engine, name, text.replace("@handler(", f"@{name}("), machine)
            handler = ctypes.CFUNCTYPE(None)(engine.get_function_address(name))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _loaded.add(name)
    return name
