"""Where a kernel runs, and what that means for its tiles."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from zoo.backends import internals
from zoo.backends.lowering import AUTO, ON_CPU, SIMULATOR, TRITON_INTERPRETER
from zoo.core.config import PLATFORMS, override, settings
from zoo.core.tile_cache import Cut, Lookup
from zoo.core.tiles import Axis, Parts

T = TypeVar("T")


class Rules(NamedTuple):
    """What a kind of processor asks of tiles and grids."""

    register: tuple[int, int]  # the rows and columns that even the smallest tile takes up
    shortest: int  # a length that suits every axis of a block, and so the least that `max_tile` can mean
    largest: int  # the most elements that a tile may have in order to hold an axis whole
    programs: int  # a grid with this many independent positions keeps all of the processor busy
    products: int  # the same for a matrix product, whose programs take more room on a GPU
    least_work: int  # the fewest elements that are worth a program of their own


# A CPU's `programs` is fixed, and not its number of cores, so that every machine adds up in the same order.
RULES = {
    "cpu": Rules(register=(1, 16), shortest=1, largest=2**18, programs=16, products=16, least_work=2**18),
    "tpu": Rules(register=(8, 128), shortest=128, largest=2**17, programs=1, products=1, least_work=1),
    "gpu": Rules(register=(1, 16), shortest=16, largest=2**14, programs=512, products=128, least_work=2**14),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """A platform's rules for tiles, and the way to execute kernels that follow them."""

    platform: str
    interpret: Any = False  # as `pl.pallas_call` takes it: False compiles for the platform
    tuned: Lookup | None = dataclasses.field(default=None, compare=False, repr=False)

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
        return cap if cap is None or not is_real else max(cap, RULES[self.platform].shortest)

    @property
    def least_rows(self) -> int:
        """The fewest rows of a matrix that a block can have, unless it has them all."""
        return RULES[self.platform].register[0]

    def factor_type(self, dtype: Any) -> Any:
        """The type to round a computed tile to before a matrix product, in a kernel whose inputs are `dtype`.

        Matrix units are fastest in 16 bits. A CPU gains nothing, and `jax.default_matmul_precision` can
        forbid the rounding.
        """
        is_exact = self.platform == "cpu" or jax.default_matmul_precision.value in ("highest", "float32")
        is_widened = self.platform == "tpu" and dtype == jnp.float16  # by `zoo.pallas_call`
        return jnp.dtype(jnp.float32 if is_exact or is_widened else dtype)

    def tiles(
        self,
        sizes: Mapping[str, int],
        *,
        cpu: Sequence[int],
        tpu: Sequence[int],
        gpu: Sequence[int],
        matrix: bool = False,
        stretch: bool = False,
        whole: Collection[str] = (),
    ) -> list[Axis]:
        """Cut axes into tiles, by a table with a column for each axis and a row for each platform.

        A tile that `zoo.tune` has stored under an axis's name takes the place of the table's, so the kernel
        must be right for any tile.

        Args:
            sizes: The name and the length of each axis.
            cpu: The longest tile for each axis. On a TPU, a block's last axis needs at least 128, and the one
                before it 8.
            matrix: Whether the tiles go into a matrix product.
            stretch: Where an axis is shorter than its tile, lengthen the tiles of the axes before it, so that
                a block keeps its number of elements.
            whole: With `stretch`, axes that are not cut at all if such a block fits on the chip.
        """
        for platform, row in {"cpu": cpu, "tpu": tpu, "gpu": gpu}.items():
            if not isinstance(row, Sized) or len(row) != len(sizes):
                raise ValueError(
                    f"{platform} must be a tuple with a tile for each axis ({', '.join(sizes)}), but got "
                    f"{row!r}. For one axis, write it as in {platform}=(128,)."
                )
        wants, last = dict(zip(sizes, self.pick(cpu=cpu, tpu=tpu, gpu=gpu), strict=True)), list(sizes)[-1]
        if not stretch:
            return [self._cut(n, sizes[n], wants[n], matrix, vectors=matrix or n == last) for n in sizes]

        rules = RULES[self.platform]
        least = dict.fromkeys(sizes, 1) | dict(zip(reversed(wants), reversed(rules.register), strict=False))

        def room(name: str, length: int) -> int:
            """What a tile of this length takes up: a narrow one still fills a whole register."""
            return self.whole(length).tile + -self.whole(length).tile % least[name]

        smallest = math.prod(room(name, sizes[name]) if name in whole else least[name] for name in sizes)
        fits = smallest <= rules.largest and all(sizes[name] <= (self.max_tile or math.inf) for name in whole)
        axes = {name: Axis(sizes[name], max(sizes[name], 1)) for name in whole if fits}
        for name in (name for name in reversed(wants) if name not in axes):
            elements = math.prod(wants[n] for n in (name, *axes))
            want = max(least[name], elements // math.prod(room(n, axis.tile) for n, axis in axes.items()))
            axes[name] = self._cut(name, sizes[name], want, matrix, vectors=name == last)
        return [axes[name] for name in sizes]

    def split(self, size: int, want: int, *, matrix: bool = False) -> Axis:
        """Cut one axis, which has no name, into tiles of at most `want` elements, or as tuned."""
        return self._cut(None, size, want, matrix, vectors=False)

    def whole(self, size: int, *, matrix: bool = False) -> Axis:
        """An axis that one tile covers. On a GPU that tile is ragged unless the size is a power of two."""
        tile = max(size, 1)
        if self.platform == "gpu":
            tile = max(pl.next_power_of_2(tile), RULES["gpu"].shortest if matrix else 1)
        return Axis(size, tile)

    def parts(self, steps: int, *, programs: int, elements: int, matrix: bool = False) -> Parts:
        """Split a reduction if its grid would otherwise leave most of the processor idle.

        Args:
            steps: The number of steps that add to each output tile.
            programs: The number of output tiles.
            elements: How many elements a step reads.
            matrix: Whether a step is a product of large tiles.
        """
        rules = RULES[self.platform]
        enough = rules.products if matrix else rules.programs
        useful = pl.cdiv(2 * enough, programs) if 0 < programs < enough else 1
        count = max(1, min(useful, steps * elements // rules.least_work))
        return Parts(steps, _even_tile(steps, pl.cdiv(steps, count), vectors=False) if count > 1 else steps)

    def _cut(self, name: str | None, size: int, want: int, matrix: bool, *, vectors: bool) -> Axis:
        if self.tuned is None:
            return self._rounded(size, want, matrix, vectors, self.max_tile)
        default = self._rounded(size, want, matrix, vectors, None).tile
        axis = self._rounded(
            size, self.tuned.tile(name, size, default) or want, matrix, vectors, self.max_tile
        )
        self.tuned.made.append(Cut(int(size), int(default), int(axis.tile), name))
        return axis

    def _rounded(self, size: int, want: int, matrix: bool, vectors: bool, cap: int | None) -> Axis:
        """The tile nearest to `want` that suits the platform."""
        want = max(1, min(want, cap or want))
        if self.platform == "gpu":
            # A ragged edge costs masks and idle lanes, so take a power of two that divides if one does.
            dividing = size & -size
            tile = min(power_of_two_below(want), dividing if dividing >= 32 else self.whole(size).tile)
            return Axis(size, self.whole(tile, matrix=matrix).tile)
        if size <= want:
            return self.whole(size)
        if self.platform == "tpu":
            return Axis(size, power_of_two_below(want))
        return Axis(size, want if cap == want else _even_tile(size, want, vectors=vectors and want % 16 == 0))


def power_of_two_below(n: int) -> int:
    return 1 << (n.bit_length() - 1)


def _even_tile(size: int, want: int, *, vectors: bool) -> int:
    """A tile near `want` that divides `size` if one does, which spares a CPU a copy of the last tile.

    With `vectors`, the tile is also a whole number of vectors, or so long that a part of one does not matter.
    """
    fewest, multiple = pl.cdiv(size, want), 16 if vectors else 1
    dividing = (size // count for count in range(fewest, 2 * fewest + 1) if size % count == 0)
    suitable = (tile for tile in dividing if not vectors or tile % 8 == 0 or tile >= 192)
    # Otherwise the one with the least padding, where each tile counts as 4 elements more.
    ragged = (pl.cdiv(size, count * multiple) * multiple for count in range(fewest, 2 * fewest + 1))
    return next(suitable, None) or min(ragged, key=lambda tile: pl.cdiv(size, tile) * (tile + 4))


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
    return _real(now.platform) if now.platform else None


def for_each_platform(fn: Callable[[Target], T]) -> Callable[[], T]:
    """Turn `fn(target)` into `fn()`, which gets the target that it is compiled for.

    While JAX traces a function it does not yet know the platform, so `fn` is traced once for each and
    the compiler keeps one.
    """
    if target := pinned_target():
        return functools.partial(fn, target)
    cpu, tpu, gpu = (functools.partial(fn, _real(platform)) for platform in PLATFORMS)
    return functools.partial(lax.platform_dependent, cpu=cpu, tpu=tpu, default=gpu)


def is_sure_to_run_on_cpu() -> bool:
    """An eager call on a machine with nothing else. A traced one could yet be lowered for any platform."""
    return internals.trace_state_clean() and len(internals.backends()) == 1 and "cpu" in internals.backends()


def current_target() -> Target:
    """The target of an eager call, on this machine and under the current settings."""
    return pinned_target() or _real(jax.default_backend())
