"""`zoo.compile`: build kernels for TPUs and GPUs, with no accelerator and no network.

A build has two stages. *Lowering* translates a kernel into the chip's kernel language, and needs only JAX.
Then the real *compiler* lays it out in the chip's memory and registers.

For a GPU the compiler is Triton, from the `gpu` extra. The TPU's lives in an environment of its own: libtpu
is not open source, and by default it looks for a cloud metadata server as soon as JAX starts, so it must not
be installed where ordinary programs run. A user's function never goes to a compiler's process. It is lowered
in this one, and the compiler gets the result as text.
"""

import concurrent.futures
import dataclasses
import functools
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from zoo.core import arguments
from zoo.core.cases import Case, shaped_like
from zoo.core.operands import is_shaped
from zoo.core.registry import Operator
from zoo.core.tile_cache import describe_arguments
from zoo.tools import plugins
from zoo.tools.compiling import gpu_builds
from zoo.tools.compiling.advice import advise
from zoo.tools.compiling.chips import CHIPS, DEFAULT_CHIPS, OFFLINE, PATIENCE, lower_function, realistic_cases
from zoo.tools.compiling.gpu_builds import GpuKernel
from zoo.tools.tables import Tabular

LOWERED_ONLY = "The real compilers did not run, and only they find a tile that overflows the chip's memory."
HOW_TO_INSTALL = (
    "In a clone of pallas-zoo, `make .venv-compile/ready` installs them (Linux, Python 3.12 or newer). "
    'For a GPU alone, `pip install ".[gpu]"` is enough.'
)

_NO_NETWORK = ["unshare", "--map-root-user", "--net"]


@dataclasses.dataclass(frozen=True)
class Build:
    """One call on one chip.

    Attributes:
        number: Which of the operator's realistic cases it is.
        stage: The last stage that it reached: "lowering" or "compiler".
        error: The words in which that stage refused it, or None if it went through.
        cause: What the error means, if it is a common one.
        fix: What to do about it.
        kernels: On a GPU, each launch: its programs, its shared memory and so on.
    """

    operator: str
    number: int
    case: str
    dtype: str
    chip: str
    stage: str | None = dataclasses.field(default=None, compare=False)
    error: str | None = dataclasses.field(default=None, compare=False)
    cause: str | None = dataclasses.field(default=None, compare=False)
    fix: str | None = dataclasses.field(default=None, compare=False)
    seconds: float | None = dataclasses.field(default=None, compare=False)
    kernels: tuple[GpuKernel, ...] = dataclasses.field(default=(), compare=False)

    @property
    def explanation(self) -> str:
        """The cause and the fix, then the start of the error itself."""
        lines = (self.error or "").strip().splitlines()
        if self.cause:
            return f"Cause: {self.cause}\nFix: {self.fix}\n{lines[0]:.400}"
        return "\n".join(f"{line:.400}" for line in lines[:20])


@dataclasses.dataclass(frozen=True, repr=False)
class Compilation(Tabular):
    """A function's builds, one for each chip. It prints as a table."""

    builds: tuple[Build, ...]

    @property
    def ok(self) -> bool:
        return not any(build.error for build in self.builds)

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        def row(build: Build) -> list[str]:
            if build.error:
                return [
                    "does not lower" if build.stage == "lowering" else "does not compile",
                    build.explanation,
                ]
            lines = [kernel.summary for kernel in build.kernels]
            if build.stage == "lowering":
                return ["lowers", "\n".join([*lines, LOWERED_ONLY])]
            return ["compiles", "\n".join(lines)]

        return ["chip", "result", ""], [[CHIPS[build.chip].title, *row(build)] for build in self.builds]


@dataclasses.dataclass(frozen=True)
class Job:
    """A build that has yet to be made."""

    build: Build
    fn: Callable[..., Any]
    case: Case
    is_built_in: bool = False  # so that the compilers' environment has it too, under the same case number


# The job that a compiler's process reads, and what to do with its answer.
Request = tuple[dict[str, Any], Callable[[dict[str, Any]], None]]


def compile(
    fn: Callable[..., Any] | str,
    /,
    *args: Any,
    chips: Sequence[str] = DEFAULT_CHIPS,
    grad: bool = False,
    lower_only: bool = False,
    env: str | os.PathLike | None = None,
    **kwargs: Any,
) -> Compilation:
    """Find out whether the kernels of `fn(*args, **kwargs)` build for TPUs and a GPU. It needs neither.

    Nothing is run. A kernel that a chip refuses raises no error: the result holds the chip's words, and for
    the common ones the cause and the fix.

    Args:
        fn: Any JAX function that launches kernels, or an operator's name.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        chips: Any of the TPUs `"v5e"` and `"v6e"`, and the GPUs `"h100"` (sm_90), `"a100"` (sm_80), `"a10"`
            (sm_86, as an RTX 3090) and `"l4"` (sm_89, as an RTX 4090).
        grad: Also build the backward pass.
        lower_only: Stop after lowering, even where the real compilers are installed.
        env: The environment with the real compilers. By default `.venv-compile`, in the current folder or
            in your clone of pallas-zoo. If there is none, a build stops after lowering, unless it is for a
            GPU and Triton is installed here.
        **kwargs: Its other arguments.

    Returns:
        A table, with `ok` and `builds`. Each build has `chip`, `stage`, `error`, `cause` and `fix`. For a
        GPU it also has `kernels`, each with `name`, `programs`, `warps`, `stages`, `shared_memory`, `spills`,
        `matrix_instructions` and `is_pipelined`.

    Examples:
        >>> x = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
        >>> zoo.compile(zoo.matmul, x, x, chips=["v5e", "h100"], lower_only=True).ok
        True
    """
    fn = plugins.function(fn)
    described = describe_arguments(args, kwargs)
    args, kwargs = jax.tree.map(lambda x: shaped_like(x) if is_shaped(x) else x, (args, kwargs))
    jobs = plan_call(fn, Case(described, *args, **kwargs).using(grad=grad), chips)
    return Compilation(tuple(compile_all(jobs, {} if lower_only else find_pythons(env))))


def plan(operators: Sequence[Operator], chips: Sequence[str], dtype: str | None = None) -> list[Job]:
    """Each operator's realistic cases on each chip, in their own types or all in `dtype`."""
    jobs: dict[Any, Job] = {}
    for op in operators:
        for number, own in enumerate(realistic_cases(op)):
            case = own.using(dtype=dtype or own.dtype)
            for chip in _known(chips):
                build = Build(op.name, number, case.name, case.dtype, chip)
                jobs.setdefault(
                    (op.name, case.name, case.dtype, chip), Job(build, op.fn, case, op.is_built_in)
                )
    return list(jobs.values())


def plan_call(fn: Callable[..., Any], case: Case, chips: Sequence[str]) -> list[Job]:
    """One call on each chip. Arguments that the function refuses are no chip's fault, so they raise here."""
    chips, name = _known(chips), getattr(fn, "__name__", type(fn).__name__)
    jax.eval_shape(case.bind(fn), *case.shapes())
    dtype = next((str(x.dtype) for x in case.shapes() if str(x.dtype) in arguments.FLOAT_TYPES), case.dtype)
    return [Job(Build(name, 0, case.name, dtype, chip), fn, case) for chip in chips]


def _known(chips: Sequence[str]) -> list[str]:
    chips = [chips] if isinstance(chips, str) else list(chips)
    for chip in chips or [""]:
        arguments.one_of("chip", chip, list(CHIPS))
    return list(dict.fromkeys(chips))


def find_compilers(env: str | os.PathLike | None) -> Path | None:
    """The Python of the compilers' environment. It is an error only if one that was named is not there."""
    places = (
        [Path(env)] if env is not None else [p / ".venv-compile" for p in (Path(), Path(__file__).parents[3])]
    )
    python = next((p for place in places if (p := place.absolute() / "bin" / "python").is_file()), None)
    if python is None and env is not None:
        raise ValueError(f"There is no compiler environment in {env}, so no compilers. {HOW_TO_INSTALL}")
    return python


def find_pythons(env: str | os.PathLike | None) -> dict[str, Path]:
    """For each platform whose compiler is installed, the Python that has it."""
    compilers = find_compilers(env)
    found = {"tpu": compilers, "cuda": gpu_builds.find_triton(compilers)}
    return {platform: python for platform, python in found.items() if python}


def compile_all(
    jobs: Sequence[Job],
    pythons: dict[str, Path],
    *,
    processes: int = 1,
    done: Callable[[Build], None] | None = None,
) -> list[Build]:
    """Make the builds, calling `done` with each. For a platform that `pythons` lacks, only lower them."""
    results: dict[Build, Build] = {}
    routines: dict[int, Any] = {}  # of each case: they are the same on every GPU

    def finish(build: Build, answer: dict[str, Any]) -> None:
        chip = CHIPS[build.chip]
        cause, fix = advise(answer["error"] or "", chip.platform)
        results[build] = dataclasses.replace(build, **answer, cause=cause, fix=fix)
        if done:
            done(results[build])

    def finish_on_gpu(job: Job, answer: dict[str, Any]) -> None:
        finish(job.build, gpu_builds.outcome(routines.get(id(job.case), ()), CHIPS[job.build.chip], answer))

    requests: dict[str, list[Request]] = {platform: [] for platform in pythons}
    for job in jobs:
        chip, start, stage, error = CHIPS[job.build.chip], time.perf_counter(), "lowering", None
        is_gpu, request = chip.platform == "cuda", None
        answer = functools.partial(finish_on_gpu, job) if is_gpu else functools.partial(finish, job.build)
        try:
            if is_gpu:
                if id(job.case) not in routines:
                    routines[id(job.case)] = gpu_builds.routines(job.fn, job.case, chip)
                if "cuda" in pythons and routines[id(job.case)]:
                    stage = "compiler"
                    request = gpu_builds.request(routines[id(job.case)], chip) | {"patience": PATIENCE}
            elif "tpu" in pythons and job.is_built_in:
                request = dataclasses.asdict(job.build)
            else:
                module = lower_function(job.fn, job.case, chip).as_text()
                request = {"chip": job.build.chip, "module": module, "devices": job.case.devices or 1}
        except Exception as failure:
            error = f"{type(failure).__name__}: {failure}"
        if request and chip.platform in pythons:
            requests[chip.platform].append((request, answer))
        else:
            answer({"stage": stage, "error": error, "seconds": round(time.perf_counter() - start, 2)})
    for platform, todo in requests.items():
        program = ["-m", "zoo.tools.compiling.chips"] if platform == "tpu" else [str(gpu_builds.SCRIPT)]
        if todo:
            _run_compilers([str(pythons[platform]), "-P", *program], todo, processes)
    return [results[job.build] for job in jobs]


def _run_compilers(command: list[str], requests: Sequence[Request], processes: int) -> None:
    # The settings in OFFLINE keep libtpu off the network. Where the system allows it, so does having none.
    if (
        shutil.which("unshare")
        and subprocess.run([*_NO_NETWORK, "true"], capture_output=True).returncode == 0
    ):
        command = [*_NO_NETWORK, *command]
    shares = [share for n in range(processes) if (share := requests[n::processes])]
    with concurrent.futures.ThreadPoolExecutor(processes) as pool:
        list(pool.map(functools.partial(_run_worker, command), shares))


def _run_worker(command: list[str], requests: Sequence[Request]) -> None:
    """A compiler that crashes takes its process with it. Blame the build in hand, and go on with the rest."""
    remaining = list(requests)
    # Its Python and its JAX may be other versions, with other packages and other flags. And a build that
    # comes out of a cache has proved nothing.
    variables = (
        os.environ | OFFLINE | {"XLA_FLAGS": "", "PYTHONPATH": "", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    )
    while remaining:
        with tempfile.TemporaryFile("w+") as todo, tempfile.TemporaryFile("w+", errors="replace") as log:
            json.dump([request for request, _ in remaining], todo)
            todo.seek(0)
            with subprocess.Popen(
                command, stdin=todo, stdout=subprocess.PIPE, stderr=log, text=True, env=variables
            ) as worker:
                for line in worker.stdout or ():
                    if line.startswith('{"error"'):
                        remaining.pop(0)[1](json.loads(line))
            log.seek(0)
            last_words = log.read()[-2000:].strip()
        if not remaining:
            return
        if -worker.returncode == signal.SIGALRM:
            error = f"The compiler had not finished after {PATIENCE} seconds."
        elif -worker.returncode in (signal.SIGABRT, signal.SIGSEGV):
            error = f"The compiler crashed: {last_words}"
        else:
            raise ValueError(f"The compiler process stopped with code {worker.returncode}: {last_words}")
        remaining.pop(0)[1]({"stage": "compiler", "error": error})
