"""The operators stay what a reader of the lessons can follow: plain Pallas, close to the public call."""

import re
import traceback
from pathlib import Path

import jax
import pytest
from jax.experimental import pallas as pl

import zoo
from zoo.core.registry import find

ZOO = Path(zoo.__file__).parent


@pytest.mark.parametrize("name", ["softmax", "matmul", "conv2d", "scaled_dot_product_attention"])
def test_block_specs_are_made_near_the_public_call(name, monkeypatch):
    stacks, make = [], pl.BlockSpec.__post_init__

    def recording(spec):
        *_, caller, _, _ = frames = traceback.extract_stack()  # the last two are __init__ and this
        if Path(caller.filename).is_relative_to(ZOO):
            stacks.append([Path(f.filename) for f in frames if Path(f.filename).is_relative_to(ZOO)])
        make(spec)

    monkeypatch.setattr(pl.BlockSpec, "__post_init__", recording)
    case = find(name).cases.benchmarks[0]
    jax.clear_caches()
    jax.eval_shape(case.bind(find(name).fn), *case.shapes())
    stacks = [stack[1:] for stack in stacks]  # without `Case.bind`
    assert {stack[-1].relative_to(ZOO).parts[0] for stack in stacks} <= {"ops", "templates"}
    assert 0 < max(map(len, stacks)) <= 10


def test_no_operator_or_template_asks_for_the_platform_or_the_version_of_jax():
    for path in [*(ZOO / "ops").rglob("*.py"), *(ZOO / "templates").rglob("*.py")]:
        assert not re.findall(r"\.platform|default_backend|__version", path.read_text(encoding="utf-8")), path
