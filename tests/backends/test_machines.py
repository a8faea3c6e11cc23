"""Each instruction set gives the right values: on this CPU if it can run them, and NEON under QEMU."""

import dataclasses
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.backends import random_kernels
from zoo.backends import native
from zoo.backends.cpu import jit, llvm, machine
from zoo.backends.cpu.machine import MACHINES
from zoo.core.registry import find
from zoo.tools.verify import check_case

HARNESS = __file__.replace("test_machines.py", "harness.c")


def under_qemu(folder):
    """What `native.run` does, with a program for Arm in place of the call from XLA."""
    neon, gcc = MACHINES["neon"], ["aarch64-linux-gnu-gcc", f"-I{jax.ffi.include_dir()}"]
    (folder / "runtime.o").write_bytes(
        jit.object_code(jit.runtime(neon.architecture, "linux"), neon, effort=0)
    )
    subprocess.run([*gcc, "-c", HARNESS], cwd=folder, check=True)

    def run(kernel, *args):
        nest, name = native.loops(kernel, neon), f"kernel{len(list(folder.iterdir()))}"
        (folder / f"{name}.o").write_bytes(jit.object_code(llvm.module(nest, neon), neon))
        link = [*gcc, "-static", f"{name}.o", "harness.o", "runtime.o", "-lm", "-o", name]
        subprocess.run(link, cwd=folder, check=True)

        def on_arm(*values):
            files = {array: folder / f"{name}.{array.name}" for array in nest.operands + nest.results}
            given = dict(zip(nest.operands, values, strict=True))
            for array, file in files.items():
                np.asarray(given.get(array, np.zeros(array.shape)), array.dtype).tofile(file)
            paths = [files[array] for array in nest.operands + nest.results]
            subprocess.run(["qemu-aarch64", folder / name, str(len(values)), *paths], check=True)
            return [np.fromfile(files[array], array.dtype).reshape(array.shape) for array in nest.results]

        blank = [native.fresh_output(array, "") for array in nest.operands[len(args) :]]
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in nest.results]
        return jax.pure_callback(on_arm, shapes, *args, *blank)[: kernel.mapping.num_outputs]

    return run


@pytest.fixture(scope="module", params=[*MACHINES, "blocks of avx512", "qemu"])
def each_machine(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "qemu":
            if not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])):
                pytest.skip("needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
            patch.setattr(native, "run", under_qemu(tmp_path_factory.mktemp("arm")))
        elif request.param == "blocks of avx512":  # its loops, in whatever instructions there are
            wide = dataclasses.replace(machine.host(), lanes=16, block=MACHINES["avx512"].block)
            patch.setattr(native, "host", lambda: wide)
        elif request.param in machine.available():
            patch.setenv("ZOO_INSTRUCTIONS", request.param)
        else:
            pytest.skip("this CPU lacks these instructions")
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1005))
def test_a_random_kernel(each_machine, seed):
    call, arrays = random_kernels.launch(seed)
    random_kernels.assert_same_on_both(call, *arrays)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("rows", [1, 333])
def test_a_layer(each_machine, rows, dtype):
    random = np.random.default_rng(0)
    x, weight = (jnp.asarray(random.normal(0, 0.3, (n, 300)), dtype) for n in (rows, 150))
    with zoo.config(target="native"):
        zoo.check(zoo.linear, zoo.reference.linear, x, weight)
        zoo.check(zoo.gelu, zoo.reference.gelu, x)
        zoo.check(lambda x: zoo.softmax(x, dim=-1), jax.nn.softmax, x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "conv2d", "quantized_linear"])
def test_an_operator_and_its_gradients(each_machine, name):
    with zoo.config(target="native"):
        assert check_case(find(name), find(name).cases.checks[0]).comparisons


@pytest.mark.parametrize(
    ("key", "instruction", "count"),
    [
        ("avx512", r"vfmadd.*zmm", 24),
        ("avx2", r"vfmadd.*ymm", 12),
        ("sse2", r"mulps.*xmm", 8),
        ("neon", r"fmla.*4s", 20),
    ],
)
def test_a_products_sums_stay_in_registers(key, instruction, count, monkeypatch):
    monkeypatch.setattr(native, "host", lambda: MACHINES[key])
    rows = MACHINES[key].block[0]
    text = zoo.source(zoo.matmul, jnp.ones((128 * rows, 200)), jnp.ones((200, 128)), language="assembly")
    loop = max(
        re.split(r"^\.?LBB.*:$", text, flags=re.MULTILINE), key=lambda x: len(re.findall(instruction, x))
    )
    loop = re.split(r"\t(?:j[a-ln-z]\w*|b\.\w\w|cbn?z)\t", loop)[0]
    assert len(re.findall(instruction, loop)) == 4 * count  # four steps along k at a time
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|\tst[rp]\tq", loop)


@pytest.mark.parametrize("columns", [21, 23, 29, 31])
def test_sums_of_an_odd_width_stay_in_registers(columns, monkeypatch):
    monkeypatch.setattr(native, "host", lambda: MACHINES["avx2"])
    text = zoo.source(zoo.matmul, jnp.ones((60, 200)), jnp.ones((200, columns)), language="assembly")
    loops = [re.split(r"\tj\w+\t", x)[0] for x in re.split(r"^\.?LBB.*:$", text, flags=re.MULTILINE)]
    products = [loop for loop in loops if "vfmadd" in loop]
    assert products and not any("(%rsp)" in loop for loop in products)


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("ZOO_INSTRUCTIONS", "mmx")
    monkeypatch.setenv("ZOO_NUM_THREADS", "many")
    with pytest.raises(ValueError, match=r"ZOO_INSTRUCTIONS must be one of .* but is 'mmx'"):
        machine.host()
    with pytest.raises(ValueError, match=r"ZOO_NUM_THREADS must be a whole number .* but is 'many'"):
        machine.threads()
