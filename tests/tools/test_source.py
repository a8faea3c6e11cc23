"""`zoo.source` shows what a launch becomes."""

import ast

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

import zoo
from tests.backends import random_kernels

X = jax.ShapeDtypeStruct((64, 1024), jnp.float32)


def softmax_kernel(x_ref, out_ref):
    x = x_ref[...]
    e = jnp.exp(x - x.max(axis=1, keepdims=True))
    out_ref[...] = e / e.sum(axis=1, keepdims=True)


ROWS = pl.BlockSpec((8, 1024), lambda i: (i, 0))
softmax = zoo.pallas_call(softmax_kernel, X, grid=8, in_specs=[ROWS], out_specs=ROWS)


def test_loops_show_what_is_parallel_stored_fused_and_a_vector():
    text = zoo.source(softmax, X)
    assert "for id0 in parallel(8):" in text
    assert text.count("empty(float32[8, 1024])") == 1  # the exponentials, which two loops use
    assert "] = exp(x_ref[i, j:j+" in text
    assert repr(text) == text


@pytest.mark.parametrize("seed", range(8))
def test_loops_are_python(seed):
    call, arrays = random_kernels.launch(seed)
    assert ast.parse(zoo.source(call, *arrays)).body[0].name == "kernel"


@pytest.mark.parametrize(("language", "words"), [("llvm", " x float>"), ("assembly", "handler:")])
def test_other_languages(language, words):
    text = zoo.source(softmax, X, language=language)
    assert words in text and "softmax_kernel" in text
    assert '<span style="color' in text._repr_html_()


def test_each_launch_is_shown_once():
    text = zoo.source(lambda x: zoo.relu(zoo.relu(zoo.silu(x))), X)
    assert [node.name for node in ast.parse(text).body] == ["silu", "relu"]
    assert zoo.source(jnp.exp, X) == "# No kernel is launched."


def test_a_name_stays_text_in_jupyter():
    call = zoo.pallas_call(softmax_kernel, X, name="<script>\nalert(1)")
    assert "<script>" not in zoo.source(call, X)._repr_html_()
    assert "\nalert" not in zoo.source(call, X, language="llvm")


def test_an_unknown_language_is_refused():
    with pytest.raises(ValueError, match="language must be one of"):
        zoo.source(softmax, X, language="cuda")
