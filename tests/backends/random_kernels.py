"""Kernels made from a seed: random operations, shapes and types, on a random ragged grid.

Their floats are small whole numbers, NaN and infinities. So every sum is exact in any order, and two back
ends must agree to the last bit.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo

TYPES = ["float32"] * 5 + [
    "bfloat16",
    "float16",
    "int32",
    "int32",
    "int8",
    "uint8",
    "uint32",
    "int16",
    "bool",
]
LENGTHS = [1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 40]
LARGEST = 6000


def on_both(call, *args, ours="native"):
    """Pairs of results: from one of our compilers, and from the grid runner."""
    results = []
    for target in (ours, "runner"):
        with zoo.config(target=target):
            results.append([np.asarray(x) for x in jax.tree.leaves(call(*args))])
    return [(widened(a), widened(b)) for a, b in zip(*results, strict=True)]


def widened(x):
    """NumPy does not know that a bfloat16 can be NaN."""
    return x.astype(np.float32) if x.dtype == jnp.bfloat16 else x


def assert_same_on_both(call, *args, **options):
    for ours, theirs in on_both(call, *args, **options):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def small(x):
    """Keeps a float from -8 to 8."""
    return x - 16 * jnp.round(x / 16) if is_float(x) else x


def numeric(x):
    return x.astype(jnp.int32) if x.dtype == bool else x


def summable(x):
    return x.astype(jnp.float32) if is_float(x) else numeric(x)


class Body:
    """Each `do_` method makes a new tile from an earlier one."""

    def __init__(self, seed, tiles, step, scratch):
        self.random, self.tiles, self.step, self.scratch = (
            np.random.default_rng(seed),
            list(tiles),
            step,
            scratch,
        )

    def run(self):
        for _ in range(self.number(3, 12)):
            self.tiles.append(self.any_move(self.pick(self.tiles[-4:])))
        return self.tiles[-3:]

    def any_move(self, x):
        name = self.pick([name for name in dir(self) if name.startswith("do_")])
        y = getattr(self, name)(x if x.ndim else x[None])
        return y if y.size <= LARGEST and y.ndim <= 4 else x

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def axis(self, x):
        return self.number(0, x.ndim - 1)

    def like(self, x):
        """Another tile of this shape and type."""
        y = self.pick(self.tiles)
        if y.shape != x.shape and self.number(0, 1):
            return jnp.flip(x, self.axis(x))
        y = small(y.astype(x.dtype))
        return (
            y if y.shape == x.shape else jnp.tile(y.ravel(), -(-x.size // y.size))[: x.size].reshape(x.shape)
        )

    def do_unary(self, x):
        x = numeric(x)
        own = [jnp.floor, jnp.isnan, jnp.isfinite] if is_float(x) else [jnp.invert, lax.population_count]
        return small(self.pick([jnp.negative, jnp.abs, jnp.sign, jnp.square, *own])(x))

    def do_binary(self, x):
        names = ["add", "multiply", "maximum", "minimum", "less", "equal", "greater_equal"]
        names += [] if x.dtype == bool else ["subtract"]
        names += [] if is_float(x) else ["bitwise_xor", "bitwise_and"]
        names += ["floor_divide", "remainder", "right_shift"] * (x.dtype.kind in "iu")
        y = self.like(x)
        y = lax.slice_in_dim(y, 0, 1, axis=self.axis(y)) if self.number(0, 1) else y
        return small(getattr(jnp, self.pick(names))(x, y))

    def do_where(self, x):
        is_early = lax.broadcasted_iota(jnp.int32, x.shape, self.axis(x)) <= self.step
        return jnp.where(is_early, x, self.like(x))

    def do_convert(self, x):
        return (
            small(x.astype(jnp.float32)).astype(self.pick(TYPES))
            if is_float(x)
            else (numeric(x) % 8).astype(self.pick(TYPES))
        )

    def do_reduce(self, x):
        axes = tuple({self.axis(x) for _ in range(self.number(1, 3))})
        how = self.pick([jnp.sum, jnp.sum, jnp.max, jnp.min, jnp.any, jnp.all])
        return small(how(summable(x) if how is jnp.sum else x, axes, keepdims=bool(self.number(0, 1))))

    def do_scan(self, x):
        if self.number(0, 1):
            return self.pick([jnp.argmax, jnp.argmin])(numeric(x), self.axis(x))
        return small(lax.cumsum(summable(x), self.axis(x), reverse=bool(self.number(0, 1))))

    def do_transpose(self, x):
        return x.transpose(self.random.permutation(x.ndim))

    def do_reshape(self, x):
        first = self.pick([n for n in range(1, x.size + 1) if x.size % n == 0])
        return x.reshape(self.pick([(first, -1), (-1, 1, first), (-1,)]))

    def do_slice(self, x):
        axis = self.axis(x)
        if self.number(0, 2):
            return lax.slice_in_dim(x, self.number(0, x.shape[axis] // 2), None, self.number(1, 3), axis)
        start = self.step * self.pick([1, -1, 5, 10**9]) + self.number(-2, 2)
        x = lax.optimization_barrier(x)  # or XLA joins this slice to the block's, and forgets to clamp it
        return lax.dynamic_slice_in_dim(x, start, self.number(1, x.shape[axis]), axis)

    def do_join(self, x):
        return self.pick([jnp.concatenate, jnp.stack])([x, self.like(x)], self.axis(x))

    def do_pad(self, x):
        widths = [(self.number(0, 2), self.number(0, 2), self.number(0, 1)) for _ in x.shape]
        return lax.pad(x, jnp.ones((), x.dtype), widths)

    def do_broadcast(self, x):
        x = jnp.expand_dims(x, axis := self.axis(x))
        return jnp.broadcast_to(x, (*x.shape[:axis], self.pick(LENGTHS), *x.shape[axis + 1 :]))

    def do_product(self, x):
        x, axis = numeric(x), self.axis(x)
        y = jnp.moveaxis(self.like(x), axis, own := self.axis(x))
        others = [[n for n in range(x.ndim) if n != summed] for summed in (axis, own)]
        batch = [axes[: self.number(0, 1)] for axes in others[:1]]
        batch.append(others[1][: len(batch[0])])
        product = lax.dot_general(x, y, (([axis], [own]), batch), preferred_element_type=summable(x).dtype)
        return small(
            product + self.like(product)
            if product.ndim and product.size <= LARGEST and self.number(0, 1)
            else product
        )

    def do_loop(self, x):
        other = self.like(x := numeric(x))

        def step(i, pair):
            return small(jnp.flip(pair[1], 0) + other + i.astype(x.dtype) % 2), pair[0]

        return lax.fori_loop(0, self.pick([3, self.step % 3]), step, (x, other))[self.number(0, 1)]

    def do_branch(self, x):
        other = self.like(x)
        return lax.switch(self.step % 4 - 1, [lambda: x, lambda: other, lambda: jnp.flip(other, -1)])

    def do_scratch(self, x):
        """Load, overwrite part of what was loaded, and only then use it."""
        ref, size = self.scratch, self.number(1, 12)
        before = ref[...]
        ref[pl.ds(self.step % 3, size)] = self.pick([before.T, before, self.like(before)])[:size]
        pl.when(self.step % 2 == 0)(lambda: ref.set(small(ref[...] + self.like(before)), ...))
        return self.pick([before, ref[...], small(before + ref[...])])


def launch(seed, masks_padding=False):
    """A function, and arrays to call it on. Padding is 0 on a GPU, so a comparison with one must mask it."""
    random = np.random.default_rng(seed)
    block = tuple(int(random.choice(LENGTHS[: 11 if n < 2 else 4])) for n in range(random.integers(1, 4)))[
        ::-1
    ]
    shape = [int(random.integers(1, 3 * n + 1)) if random.random() < 0.5 else 2 * n for n in block]
    grid = tuple(map(pl.cdiv, shape, block))
    arrays = [random.integers(-8, 8, shape).astype(np.float32) for _ in range(2)]
    arrays[0].flat[random.integers(math.prod(shape))] = random.choice([0, 0, 0, np.nan, np.inf, -np.inf])
    arrays = [jnp.asarray(x).astype(random.choice(TYPES)) for x in arrays]

    def results(x, y, step, scratch):
        # Padding is NaN or the least integer. A little of that is a test, and a lot would hide every result.
        tiles = (
            [x, y]
            if seed % 4 == 0
            else [jnp.where(abs(numeric(t).astype(float)) <= 8, t, jnp.ones_like(t)) for t in (x, y)]
        )
        return Body(seed, [small(t) for t in tiles], step, scratch).run()

    def kernel(x_ref, y_ref, copy_ref, *refs):
        *out_refs, scratch = refs
        step = sum(pl.program_id(n) * math.prod(grid[n + 1 :]) for n in range(len(grid)))
        pl.when(step == 0 if seed % 3 == 0 else True)(lambda: scratch.set(jnp.ones((16, 16)), ...))
        copy_ref[...] = x_ref[...]
        x, y = x_ref[...], y_ref[...]
        for n in range(len(grid) * masks_padding):
            inside = pl.program_id(n) * block[n] + lax.broadcasted_iota(jnp.int32, block, n) < shape[n]
            x, y = (jnp.where(inside, tile, jnp.zeros_like(tile)) for tile in (x, y))
        for ref, value in zip(out_refs, results(x, y, step, scratch), strict=True):
            ref[...] = value

    tiles = [jax.ShapeDtypeStruct(block, x.dtype) for x in arrays]
    outs = jax.eval_shape(lambda *args: results(*args, jax.new_ref(jnp.ones((16, 16)))), *tiles, jnp.int32(0))
    spec = pl.BlockSpec(block, lambda *ids: ids)
    specs = [
        pl.BlockSpec((*[None] * len(grid), *o.shape), lambda *ids, n=o.ndim: (*ids, *[0] * n)) for o in outs
    ]
    call = zoo.pallas_call(
        kernel,
        [arrays[0], *(jax.ShapeDtypeStruct((*grid, *o.shape), o.dtype) for o in outs)],
        grid=grid,
        in_specs=[spec, spec],
        out_specs=[spec, *specs],
        scratch_shapes=[pltpu.VMEM((16, 16), jnp.float32)],
    )
    return call, arrays
