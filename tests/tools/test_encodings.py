"""Reports print wherever the output goes. Redirected on Windows, it is in cp1252 or another code page."""

import io
import os
import subprocess
import sys

import jax.numpy as jnp
import pytest

import lessons
import zoo
from lessons.grading import find
from zoo.tools.doctor import diagnose
from zoo.tools.roofline import TPU_V5E


@pytest.fixture(scope="module")
def reports():
    x = jnp.ones((8, 128))
    explanation = zoo.explain(zoo.relu, x)
    return [
        explanation,
        explanation.timeline(TPU_V5E),
        explanation.steps(),
        zoo.check(zoo.relu, zoo.reference.relu, x),
        zoo.fuse(lambda x: jnp.tanh(x @ x.T + 1)).report(x),  # its table quotes this line: 東京
        zoo.profile(zoo.relu, x, rounds=1, roofline=TPU_V5E),
        TPU_V5E,
        diagnose(),
    ]


@pytest.mark.parametrize(
    ("encoding", "times"), [("cp1252", "×"), ("cp437", "x"), ("ascii", "x"), ("utf-8", "×")]
)
def test_every_report_and_a_verdict(reports, monkeypatch, tmp_path, encoding, times):
    monkeypatch.setenv("ZOO_DATA_DIR", str(tmp_path))
    output = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        print(*reports, reports, sep="\n")
        lessons.grade("1.1", find("1.1").solution[-1])
    text = output.buffer.getvalue().decode(encoding)
    assert f"8 {times} 128" in text and "1.1: passed" in text
    assert ("───" if encoding in ("cp437", "utf-8") else "---") in text


@pytest.mark.slow
@pytest.mark.parametrize("command", ["list", "progress", "tune relu --shape 8x8 --max-seconds 0.1", "--help"])
def test_the_command(command):
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert subprocess.check_output([sys.executable, "-m", "zoo", *command.split()], env=env).isascii()
