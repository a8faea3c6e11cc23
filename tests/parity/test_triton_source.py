"""The text of `zoo.source(..., language="triton")` runs by itself, on PyTorch's tensors."""

import os
import subprocess
import sys

import jax.numpy as jnp
import pytest

import zoo
from tests.backends.gpu.kernels import from_lesson, shaped

pytestmark = pytest.mark.triton

# Each has a function, its arguments, and a check in PyTorch, to which `run` is the script's launcher.
CALLS = {
    "matmul": (
        from_lesson(14, "matmul"),
        [shaped(40, 50, dtype=jnp.float16), shaped(50, 30, dtype=jnp.float16), 24, 16, 16],
        "a, b = torch.randn(40, 50).half(), torch.randn(30, 50).half().T; same(run(a, b), a @ b)",
    ),
    "attention": (
        from_lesson(20, "flash"),
        [shaped(20, 8)] * 3 + [16],
        "x = torch.randn(3, 20, 8); same(run(*x), F.scaled_dot_product_attention(*x, is_causal=True))",
    ),
    "aliased": (
        from_lesson(22, "copy_page"),
        [shaped(4, 2, 3), shaped(2, dtype=jnp.int32)],
        "x = torch.randn(4, 2, 3); same(run(torch.tensor([0, 2]).int(), x), x[[0, 1, 0, 3]])\n"
        "assert not x[0].equal(x[2])",
    ),
    "tanh": (zoo.tanh, [shaped(5, 7)], "x = torch.randn(5, 7); same(run(x), x.tanh())"),
}
START = """
import runpy, sys, torch, torch.nn.functional as F
from torch.testing import assert_close as same
sys.modules |= {"jax": None, "zoo": None}
names = runpy.run_path("kernel.py", run_name="__main__")
(run,) = (f for name, f in names.items() if name.startswith("launch_"))
"""


@pytest.mark.parametrize("name", CALLS)
def test_the_script_runs_and_matches_torch(name, tmp_path):
    fn, args, check = CALLS[name]
    (tmp_path / "kernel.py").write_text(zoo.source(fn, *args, language="triton"), encoding="utf-8")
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", START + check], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "tensor(" in done.stdout, done.stderr
