"""What quantization costs SmolLM2, and saves. The first run downloads it (270 MB)."""

import dataclasses
import json
import os
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from recipes.infer.long.reader import Reader, encode
from recipes.infer.model import load
from recipes.infer.quality.perplexity import scores
from recipes.infer.quantization.rounding import quantize_params, weight_bytes

pytestmark = pytest.mark.slow


def measure(model, kind):
    params = quantize_params(model.config, model.params, kind) if kind else model.params
    reader = Reader(dataclasses.replace(model, params=params), 512)
    *_, score = scores(reader, encode(model, topics["execmodel"])[:513])
    assert score.tokens == 512
    return score.perplexity, weight_bytes(params)


@pytest.fixture(scope="module")
def measured():
    """In a new process, because the tests' XLA_FLAGS make a real model several times slower."""
    output = subprocess.check_output([sys.executable, __file__], env=os.environ | {"XLA_FLAGS": ""})
    return json.loads(output)


@pytest.mark.parametrize(("kind", "most_rise", "least_shrink"), [("int8", 0.03, 3.5), ("int4", 0.22, 5)])
def test_size_and_perplexity(measured, kind, most_rise, least_shrink):
    (before, floats), (after, size) = measured[""], measured[kind]
    print(f"{kind}: perplexity {before:.3f} rises by {after / before - 1:.1%}")
    assert after / before - 1 < most_rise
    assert floats / size >= least_shrink


if __name__ == "__main__":
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(json.dumps({kind: measure(model, kind) for kind in ("", "int8", "int4")}))
