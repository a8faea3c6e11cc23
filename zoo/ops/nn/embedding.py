"""Embedding: look rows up in a table.

    y[t] = W[id[t]]        dW[v] = Σ dy[t], over the tokens t whose id is v

Forward, the ids are a scalar table that the index map reads, so each grid step fetches the row it needs.

Backward, many tokens may add to one row, and on a GPU they would race. So the work is turned around:
each tile of the table collects its own tokens. Sorted by id they lie side by side, and a product with a
matrix of zeros and ones adds them up.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.core.target import Target
from zoo.core.tiles import dot, load, store
from zoo.ops.nn.cases import embedding as cases

# A TPU keeps scalar tables in a memory of 1 MB, so a longer list of ids takes several launches.
_IDS_PER_LAUNCH = 2**16


def embedding_reference(input: Array, weight: Array, padding_idx: int | None = None) -> Array:
    if padding_idx is not None:
        weight = weight.at[padding_idx].set(lax.stop_gradient(weight[padding_idx]))
    return weight[input]


@tiled
def gather_rows(target: Target, table: Array, ids: Array, *, name: str) -> Array:
    """`table[ids]` for a vector of ids, with no gradient. An id outside the table gives a row of NaN."""
    rows, width = table.shape
    if ids.size == 0:
        return jnp.zeros((0, width), table.dtype)
    (columns,) = target.tiles({"columns": width}, cpu=(2**14,), tpu=(2**13,), gpu=(2**10,))
    band = target.least_rows  # a TPU fetches no fewer than 8 rows, and picks the wanted one on the chip

    def band_of(row: Array) -> Array:
        return lax.div(jnp.clip(row, 0, max(rows - 1, 0)), jnp.int32(band))

    def gather_kernel(ids_ref: Any, table_ref: Any, out_ref: Any) -> None:
        row, tile = ids_ref[pl.program_id(0)], load(table_ref)
        if band > 1:
            in_band = band_of(row) * band + lax.broadcasted_iota(jnp.int32, tile.shape, 0)
            tile = jnp.where(in_band == row, tile, 0).sum(axis=0, keepdims=True)
        store(out_ref, jnp.where((row >= 0) & (row < rows), tile, jnp.nan))

    def gather(ids: Array) -> Array:
        return pallas_call(
            gather_kernel,
            ShapeDtypeStruct((ids.size, 1, width), table.dtype),
            name=name,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(ids.size, columns.count),
                in_specs=[pl.BlockSpec((band, columns.tile), lambda t, c, ids_ref: (band_of(ids_ref[t]), c))],
                out_specs=pl.BlockSpec((None, 1, columns.tile), lambda t, c, ids_ref: (t, 0, c)),
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        )(ids, table)[:, 0]

    return jnp.concatenate(
        [gather(ids[n : n + _IDS_PER_LAUNCH]) for n in range(0, ids.size, _IDS_PER_LAUNCH)]
    )


@tiled
def add_rows(target: Target, values: Array, ids: Array, *, rows: int, name: str) -> Array:
    """A table of `rows` rows, with `values[t]` added to row `ids[t]`. Ids outside the table are dropped."""
    ids, order = lax.sort_key_val(ids, jnp.arange(ids.size, dtype=jnp.int32))
    values = gather_rows(values, order, name=f"{name}_sort")
    table, tokens, columns = target.tiles(
        {"rows": rows, "tokens": ids.size, "columns": values.shape[1]},
        cpu=(128, 32, 1024),
        tpu=(512, 256, 512),
        gpu=(64, 32, 64),
        matrix=True,
    )
    # Tile v of the table gets the tokens from edges[v] up to edges[v + 1], from these tiles of tokens.
    edges = jnp.searchsorted(ids, jnp.arange(table.count + 1, dtype=jnp.int32) * table.tile).astype(jnp.int32)
    first = jnp.minimum(edges[:-1] // tokens.tile, tokens.count - 1)
    stop = jnp.where(edges[:-1] < edges[1:], (edges[1:] - 1) // tokens.tile + 1, first)

    def add_kernel(
        first_ref: Any, stop_ref: Any, ids_ref: Any, values_ref: Any, out_ref: Any, total_ref: Any
    ) -> None:
        v, t = pl.program_id(0), pl.program_id(2)

        @pl.when(t == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        @pl.when((first_ref[v] <= t) & (t < stop_ref[v]))
        def _() -> None:
            tile = tokens.mask(values_ref[...], t, 0)
            is_own = (table.positions(v, 0) == tokens.mask(ids_ref[...], t, 1, -1)).astype(jnp.float32)
            with jax.default_matmul_precision("highest"):  # this is a sum, so no bit may be rounded away
                total_ref[...] += dot(is_own.astype(tile.dtype), tile)

        @pl.when(t == tokens.count - 1)
        def _() -> None:
            store(out_ref, total_ref[...])

    def visited(v: Any, t: Any, first_ref: Any, stop_ref: Any) -> Array:
        """A skipped step names the same tile as its neighbour, and so fetches nothing."""
        return jnp.maximum(jnp.minimum(t, stop_ref[v] - 1), first_ref[v])

    return pallas_call(
        add_kernel,
        ShapeDtypeStruct((rows, columns.size), values.dtype),
        name=name,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(table.count, columns.count, tokens.count),
            in_specs=[
                pl.BlockSpec((1, tokens.tile), lambda v, c, t, *refs: (0, visited(v, t, *refs))),
                pl.BlockSpec((tokens.tile, columns.tile), lambda v, c, t, *refs: (visited(v, t, *refs), c)),
            ],
            out_specs=pl.BlockSpec((table.tile, columns.tile), lambda v, c, *_: (v, c)),
            scratch_shapes=[pltpu.VMEM((table.tile, columns.tile), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(first, stop, ids[None, :], values)


@jitted
def _embedding(input: Array, weight: Array, padding_idx: int | None) -> Array:
    ids = input.reshape(-1).astype(jnp.int32)
    return _lookup(len(weight), padding_idx, weight, ids).reshape(*input.shape, weight.shape[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _lookup(rows: int, padding_idx: int | None, weight: Array, ids: Array) -> Array:
    return gather_rows(weight, ids, name="embedding")


def _lookup_backward(rows: int, padding_idx: int | None, ids: Array, dy: Array) -> tuple[Array, None]:
    if padding_idx is not None:
        ids = jnp.where(ids == padding_idx, -1, ids)
    return add_rows(dy, ids, rows=rows, name="embedding_backward"), None


_lookup.defvjp(lambda *args: (_lookup(*args), args[-1]), _lookup_backward)


@operator(family="lookup", reference=embedding_reference, cases=cases.EMBEDDING, flops=lambda *_, **__: 0)
def embedding(
    input: Int[Array, "*ids"],
    weight: Float[Array, "rows width"],
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Float[Array, "*ids width"]:
    r"""Look up one row of a table for each id.

    $$y_t = W_{\mathrm{id}_t}$$

    Args:
        input: Integer ids, in any shape.
        weight: The table, [rows, width].
        padding_idx: A row that gets no gradient.
        max_norm: Not built.
        norm_type: Not built.
        scale_grad_by_freq: Not built.
        sparse: Not built.

    Returns:
        [*input.shape, width].

    Differences from PyTorch:
        Under `jax.jit` the ids are not known in time to refuse one that lies outside the table. Such an
        id gives a row of NaN. A NaN or infinity in the gradient spreads to the other rows of its tile.

    Examples:
        >>> zoo.embedding(jnp.array([2, 0]), jnp.arange(6.0).reshape(3, 2))
        Array([[4., 5.],
               [0., 1.]], dtype=float32)
    """
    arguments.not_built(
        max_norm=max_norm is not None,
        norm_type=norm_type != 2,
        scale_grad_by_freq=scale_grad_by_freq,
        sparse=sparse,
    )
    arguments.integers("input", input)
    arguments.floats(weight=weight)
    if weight.ndim != 2:
        raise ValueError(f"weight must be a table [rows, width], but has shape {weight.shape}.")
    rows = len(weight)
    if padding_idx is not None:
        if not -rows <= arguments.whole_number("padding_idx", padding_idx) < rows:
            raise ValueError(f"padding_idx must be one of the table's {rows} rows, but got {padding_idx}.")
        padding_idx %= rows
    arguments.between("Ids", input, 0, rows - 1, "Is this the right tokenizer?")
    return _embedding(input, weight, padding_idx)
