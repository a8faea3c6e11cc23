"""Requests that share the engine: none changes another, and none keeps its pages."""

import concurrent.futures

import numpy as np
import pytest

from recipes.infer import LLM, paged_model

pytestmark = pytest.mark.slow

TEXT = "The quick brown fox jumps over the lazy dog. " * 5
PROMPTS = [TEXT[start:stop] for start, stop in [(0, 1), (0, 40), (0, 70), (3, 9), (5, 150), (0, 64), (9, 41)]]


@pytest.fixture
def small(folder):
    return LLM(folder, cache_tokens=256)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 5, "top_p": 0.9}])
def test_neighbours_and_preemption_change_nothing(folder, small, options):
    options |= {"max_new_tokens": 40, "ignore_eos": True}
    alone = [LLM(folder, cache_tokens=256).generate(prompt, **options)[0] for prompt in PROMPTS]
    assert small.generate(PROMPTS, **options) == alone
    scheduler = small._engine.scheduler
    assert scheduler.preemptions > 0
    assert scheduler.reused_tokens > 0
    assert scheduler.pool.in_use == 0


def test_logits_do_not_skip_a_cached_prefix(small, tokenizer, reference):
    small.generate(TEXT[:100], 1)
    ids = tokenizer.encode(TEXT[:100]).ids
    np.testing.assert_allclose(small.logits(ids), reference(ids), atol=5e-5)


def test_stale_pages_are_never_read(small):
    expected = small.generate(PROMPTS[3], 5)
    small._engine.model.pools = [
        (keys * np.nan, values * np.nan) for keys, values in small._engine.model.pools
    ]
    assert small.generate(PROMPTS[3], 5) == expected


def test_an_abandoned_stream_frees_its_pages(small):
    stream = small.stream("Hello", 100, ignore_eos=True)
    next(stream)
    assert small._engine.scheduler.pool.in_use == 1
    del stream
    small.stream("Never started")
    assert small._engine.scheduler.pool.in_use == 0
    assert small._engine.is_idle


def test_an_interrupt_in_a_layer_harms_no_other_request(small, monkeypatch):
    (expected,) = small.generate(PROMPTS[1], 30)
    stream = small.stream(PROMPTS[1], 30)
    first, layers = next(stream), paged_model.some_layers

    def interrupted(*args):
        layers(*args)  # which uses up the pools
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(paged_model, "some_layers", interrupted)
        small.generate(PROMPTS)
    assert small._engine.scheduler.pool.in_use == 0
    assert first + "".join(stream) == expected.text
    assert small._engine.is_idle


def test_a_paused_stream_loses_nothing(small):
    stream = small.stream("Hello", 20)
    first = next(stream)
    (later,) = small.generate("Hello", 20)
    assert first + "".join(stream) == later.text


def test_calls_from_several_threads(small):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda prompt: small.generate(prompt, 20)[0], PROMPTS))
    assert together == small.generate(PROMPTS, 20)


def test_a_request_that_the_cache_cannot_hold(small):
    with pytest.raises(ValueError, match=r"make 305.*cache holds 256.*cache_tokens"):
        small.generate("Hello", 300)


@pytest.mark.parametrize(("context", "tokens"), [(64, 4096), (8192, 8192), (2**30, 2**30 // 256)])
def test_the_default_cache_holds_the_context_up_to_a_gibibyte(save, context, tokens):
    assert LLM(save(max_position_embeddings=context))._engine.capacity == tokens  # of 256 bytes each
