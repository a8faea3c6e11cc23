import os
import subprocess
import sys

import pytest

import lessons


def test_a_missing_package_is_named_with_its_install_command(monkeypatch, capsys):
    assert lessons.has("json") and capsys.readouterr().out == ""
    for name in ("torch", "flax"):
        monkeypatch.setitem(sys.modules, name, None)
    assert not lessons.has("json", "torch", "flax")
    torch, flax = capsys.readouterr().out.splitlines()
    assert 'pip install ".[torch]"' in torch and "pip install flax" in flax


def test_an_unknown_device():
    with pytest.raises(ValueError, match="'cuda'"):
        lessons.use_device("cuda")


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "told"), [("", ""), ("gpu", "JAX is using no GPU")])
def test_without_a_gpu_the_lesson_runs_on_the_cpu(setting, told):
    code = "import jax, lessons; lessons.use_device(); print(jax.default_backend())"
    env = os.environ | {"ZOO_LESSON_DEVICE": setting, "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.startswith(told) and printed.endswith("cpu\n")
