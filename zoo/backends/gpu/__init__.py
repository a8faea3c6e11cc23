"""The GPU back end: our own compiler, from a Pallas kernel to Triton source.

| pass | gives |
|---|---|
| `../flatten.py`, `../independence.py` | operations on whole tiles, and the independent axes, as for a CPU |
| `schedule.py` | what one program does: loops over the other axes, with `pl.when` moved out of them |
| `writer.py`, `control.py` | a `Routine`: the same with variables, masks, and lengths that are powers of 2 |
| `source.py` | Triton source |

`translate.py` runs them. `resources.py` chooses warps and stages. Then the source is launched on a GPU
(`launch.py`), interpreted on a CPU (`interpreter.py`), or only compiled (`build.py`). Where jax-triton is not
installed, `fallback.py` gives the routine to JAX's own Triton lowering.
"""
