"""Where a kernel runs, and what that means for its tiles."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental import pallas as pl

from zoo.backends import internals
from zoo.backends.lowering import AUTO, ON_CPU, SIMULATOR, TRITON_INTERPRETER
from zoo.core.config import override, settings
from zoo.core.tiles import Axis
from zoo.core.tuned import Cut, Cutter, cutter_for

T = TypeVar("T")

PLATFORMS = ("cpu", "tpu", "gpu")

# The shortest side that suits every position in a block. A TPU's vector registers are 128 lanes wide,
# and a GPU's matrix units take tiles of 16 × 16.
_SHORTEST_SIDE = {"tpu": 128, "gpu": 16}


@dataclasses.dataclass(frozen=True)
class Target:
    """A platform's rules for tiles, and the way to execute kernels that follow them."""

    platform: str
    interpret: Any = False  # as `pl.pallas_call` takes it: False compiles for the platform
    cutter: Cutter | None = dataclasses.field(default=None, compare=False, repr=False)  # tuned tiles

    def pick(self, *, cpu: T, tpu: T, gpu: T) -> T:
        """The value for this platform."""
        return {"cpu": cpu, "tpu": tpu, "gpu": gpu}[self.platform]

    def pinned(self) -> contextlib.AbstractContextManager:
        """Inside this block every launch is for this target."""
        return override(pinned=self)

    @property
    def max_tile(self) -> int | None:
        """The cap from `zoo.config`, raised to what real hardware needs."""
        cap = settings().max_tile
        is_real = self.interpret in (False, TRITON_INTERPRETER)
        return cap if cap is None or not is_real else max(cap, _SHORTEST_SIDE[self.platform])

    def split(self, size: int, want: int, *, matrix: bool = False, vectors: bool = False) -> Axis:
        """Cut a side into tiles of at most `want` elements.

        On a TPU, want at least 128 for a block's last side and at least 8 for the side before it.
        `matrix` says that the tile goes into a `dot`. `vectors` says that on a CPU a whole number of vectors
        matters more than dividing the side. If `zoo.tune` has found a better tile for this call, that takes
        the place of `want`, so the kernel must be right for any tile.
        """
        if self.cutter is None:
            return self._split(size, want, matrix, vectors, self.max_tile)
        default = self._split(size, want, matrix, vectors, None).tile
        axis = self._split(size, self.cutter.next_tile(size, default) or want, matrix, vectors, self.max_tile)
        self.cutter.made.append(Cut(int(size), int(default), int(axis.tile)))
        return axis

    def _split(self, size: int, want: int, matrix: bool, vectors: bool, cap: int | None) -> Axis:
        want = max(1, min(want, cap or want))
        if self.platform == "gpu":
            # A ragged edge costs masks and idle lanes, so take a power of two that divides if one does.
            dividing = size & -size
            tile = min(_power_of_two_below(want), dividing if dividing >= 32 else self.whole(size).tile)
            return Axis(size, self.whole(tile, matrix=matrix).tile)
        if size <= want:
            return self.whole(size)
        if self.platform == "tpu":
            return Axis(size, _power_of_two_below(want))
        return Axis(
            size, want if cap == want else _even_tile(size, want, 16 if vectors and want % 16 == 0 else 1)
        )

    def whole(self, size: int, *, matrix: bool = False) -> Axis:
        """A side that one tile covers. On a GPU that tile is ragged unless the size is a power of two."""
        tile = max(size, 1)
        if self.platform == "gpu":
            tile = max(pl.next_power_of_2(tile), _SHORTEST_SIDE["gpu"] if matrix else 1)
        return Axis(size, tile)


def _power_of_two_below(n: int) -> int:
    return 1 << (n.bit_length() - 1)


def _even_tile(size: int, want: int, multiple: int) -> int:
    """A `multiple` near `want` that divides `size` if one does, to spare the CPU a copy of the last tile."""
    fewest = pl.cdiv(size, want)
    count = next((n for n in range(fewest, 2 * fewest + 1) if size % (n * multiple) == 0), fewest)
    return pl.cdiv(size, count * multiple) * multiple


def _real(platform: str) -> Target:
    return emulated(platform) if platform == "cpu" else Target(platform)


def emulated(platform: str) -> Target:
    """A platform's tiles on a CPU's back end, to test or describe them on any machine."""
    asked = settings().target
    return Target(platform, asked if asked in ON_CPU else AUTO)


def pinned_target() -> Target | None:
    """The target that the settings ask for, or None to follow the data."""
    now = settings()
    if now.pinned:
        return now.pinned
    if now.target == "interpret":
        return Target("cpu", True)
    if now.target == "tpu-interpret":
        return Target("tpu", SIMULATOR)
    if now.target == "gpu-interpret":
        return Target("gpu", TRITON_INTERPRETER)
    return None


def per_target(fn: Callable[..., T]) -> Callable[..., T]:
    """Turn `fn(target, ...)` into `fn(...)`, called with the target that it is compiled for.

    While JAX traces a function it does not yet know the platform, so `fn` is traced once for each and
    the compiler keeps one.
    """

    @functools.wraps(fn)
    def dispatch(*args: Any, **kwargs: Any) -> T:
        def on(target: Target) -> T:
            cutter = cutter_for(target.platform, fn, args, kwargs)
            return fn(dataclasses.replace(target, cutter=cutter), *args, **kwargs)

        if target := pinned_target():
            return on(target)
        return lax.platform_dependent(
            cpu=lambda: on(_real("cpu")),
            tpu=lambda: on(_real("tpu")),
            default=lambda: on(_real("gpu")),
        )

    return dispatch


def is_sure_to_run_on_cpu() -> bool:
    """An eager call on a machine with nothing else. A traced one could yet be lowered for any platform."""
    return internals.trace_state_clean() and len(internals.backends()) == 1 and "cpu" in internals.backends()


def current_target() -> Target:
    """The target of an eager call, on this machine and under the current settings."""
    return pinned_target() or _real(jax.default_backend())
