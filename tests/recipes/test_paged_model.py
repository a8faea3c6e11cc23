"""The model on its paged cache: its values, its memory, and what it runs on."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import zoo
from recipes.infer import LLM, paged_model
from recipes.infer.model import load
from recipes.infer.paged_model import PagedModel
from recipes.models import decoder, rope
from recipes.models.config import Config, RopeScaling
from recipes.models.layers import Layers
from recipes.models.tensors import to_params

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(1).integers(257, size=600)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.mark.parametrize("length", [1, 128, 129, 256, 600])
def test_logits_match_float64(llm, reference, length):
    np.testing.assert_allclose(llm.logits(IDS[:length]), reference(IDS[:length]), atol=5e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_stay_close_at_late_positions(folder, reference, dtype):
    logits = LLM(folder, dtype).logits(IDS)
    assert 0.1 < np.abs(logits - reference(IDS))[256:].mean() / float(jnp.finfo(dtype).eps) < 4
    assert (logits.astype(dtype) != logits).mean() > 0.9  # rounded states would let neighbours change tokens


def test_an_8_bit_cache_is_small_and_close(folder, reference):
    llm = LLM(folder, quantize_cache="int8")
    assert 0.1 < np.abs(llm.logits(IDS) - reference(IDS)).mean() * 254 < 4  # in units of the rounding
    paged = llm._engine.model
    held = sum(part.nbytes for part in jax.tree.leaves(paged.pools))
    assert held == llm._engine.capacity * paged_model.bytes_per_token(paged.config, "int8")


@pytest.mark.parametrize(
    "sizes",
    [
        {"model_type": "gpt2", "vocab_size": 1031},  # which is padded
        {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2},
    ],
    ids=["gpt2", "mixtral"],
)
def test_other_families_give_on_pages_what_they_give_whole(tmp_path, tokenizer, sizes):
    config = dataclasses.replace(Config("", 257, 16, 24, 2, 2, 2, 8, 64), **sizes)
    random = np.random.default_rng(0)
    params = to_params(
        decoder.tensors(config, tied=True), lambda t: random.normal(0, 0.4, t.shape).astype("f")
    )
    decoder.write_model(tmp_path, config, params)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    whole = jax.jit(lambda params: decoder.forward(config, Layers(zoo.reference), params, IDS[None, :64]))
    np.testing.assert_allclose(LLM(tmp_path).logits(IDS[:64]), whole(params)[0], atol=5e-5)


def test_rope_scaling(model):
    def frequencies(*scaling):
        config = dataclasses.replace(model.config, rope_theta=10_000, rope_scaling=RopeScaling(*scaling))
        return rope.frequencies(config)

    np.testing.assert_allclose(frequencies("linear", 4), np.array([1, 0.1, 0.01, 0.001]) / 4, rtol=1e-6)
    # In this context the pairs turn 25, 2.5, 0.25 and 0.025 times: kept, halfway between 1 and 4, and slowed.
    expected = [1, (0.1 + 0.1 / 8) / 2, 0.01 / 8, 0.001 / 8]
    np.testing.assert_allclose(frequencies("llama3", 8, 1, 4, 50 * np.pi), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "cache", "shape"),
    [("float32", None, (1, 1)), ("float32", "int8", (1, 128)), ("bfloat16", None, (1, 128))],
)
def test_a_step_copies_no_pool(folder, dtype, cache, shape):
    paged = PagedModel(load(folder, dtype), 2**14, paged_model.pool_dtype(dtype, cache))
    pool, x = jax.eval_shape(paged.empty_pool), jnp.zeros((*shape, 32))
    step = paged_model.some_layers.lower(
        paged.config, paged.layers, [(pool, pool)] * 2, x, paged.batch([], *shape)
    )
    memory = step.compile().memory_analysis()
    size = paged.pages * paged_model.PAGE_SIZE * paged_model.bytes_per_token(paged.config, paged.pool_dtype)
    assert memory.alias_size_in_bytes == size  # both pools of both layers
    assert memory.temp_size_in_bytes < size / 32


@pytest.mark.parametrize("bits", [None, 8])
def test_an_odd_head_is_not_copied_for_each_token(model, bits):
    matrix = jnp.zeros((50_257, 32))
    matrix = zoo.Quantized(matrix.astype(jnp.int8), matrix[:, :1]) if bits else matrix
    config = dataclasses.replace(model.config, vocab_size=50_257)
    odd = dataclasses.replace(model, config=config, params=model.params | {"head": matrix})
    step = paged_model.head.lower(config, PagedModel(odd, 1, "float32").ends, jnp.zeros((1, 32)))
    assert step.out_info.shape == (1, 50_257)
    assert step.compile().memory_analysis().temp_size_in_bytes < jax.tree.leaves(matrix)[0].nbytes / 2


def test_the_arithmetic_is_in_kernels(model):
    paged = PagedModel(model, 4, "float32")

    def step(ends, weights, batch):
        x = paged_model.embed(model.config, "float32", ends, batch.tokens, batch.positions)
        x, _ = paged_model.layer(model.config, weights, (paged.empty_pool(), paged.empty_pool()), x, batch)
        return paged_model.head(model.config, ends, x[0])

    def floats_outside_kernels(jaxpr):
        for equation in jaxpr.eqns:
            if any(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in equation.outvars):
                yield equation.primitive.name
            if equation.primitive.name != "pallas_call":
                for inner in jaxprs_in_params(equation.params):
                    yield from floats_outside_kernels(inner)

    traced = jax.make_jaxpr(step)(paged.ends, paged.layers[0], paged.batch([], 1, 1))
    used = set(floats_outside_kernels(traced.jaxpr))
    assert "pallas_call" in used
    assert not used & {
        "dot_general",
        "gather",
        "reduce_sum",
        "reduce_max",
        "exp",
        "logistic",
        "rsqrt",
        "sqrt",
    }
