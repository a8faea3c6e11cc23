import dataclasses
import importlib
import json
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

import zoo
from zoo import cli
from zoo.backends.cpu import machine
from zoo.backends.extras import MissingExtraError, require
from zoo.core import registry
from zoo.core.cases import Case, Cases, normal
from zoo.core.target import emulated
from zoo.tools import doctor
from zoo.tools.compiling import chips
from zoo.tools.compiling import compile as compiler
from zoo.tools.verify import check_case

EXAMPLE = Path(__file__).parent.parent / "examples" / "block_conv2d"


@pytest.fixture
def zoo_command(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["zoo", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def small_silu(monkeypatch):
    """Give silu one small case, and give a function that changes its declaration further."""

    def change(**fields):
        monkeypatch.setitem(registry._operators, "silu", dataclasses.replace(registry.find("silu"), **fields))

    change(cases=Cases([Case("small", normal(9))], [Case("small", normal(9))]))
    return change


def test_list(zoo_command):
    code, out, _ = zoo_command("list", "--json")
    assert code == 0
    assert [row["operator"] for row in json.loads(out)["results"]] == [op.name for op in registry.operators()]
    assert "matmul" in zoo_command("list")[1]


def test_check_prints_json_on_stdout_and_progress_on_stderr(zoo_command, small_silu):
    code, out, err = zoo_command("check", "silu", "--json", "--dtype", "bfloat16")
    assert code == 0 and "silu" in err
    assert json.loads(out)["results"] == [
        {"operator": "silu", "case": "small", "dtype": "bfloat16", "error": None}
    ]


def test_check_can_forbid_the_grid_runner(zoo_command, small_silu):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.nextafter(x_ref[...], x_ref[...])

    small_silu(fn=lambda x: zoo.silu(x) + 0 * zoo.pallas_call(kernel, jnp.ones(1))(jnp.ones(1))[0])
    assert zoo_command("check", "silu")[0] == 0
    code, out, _ = zoo_command("check", "silu", "--target", "native")
    assert code == 1 and "nextafter" in out


def test_check_fails_for_a_wrong_operator(zoo_command, small_silu):
    small_silu(reference=lambda x: x)
    code, out, _ = zoo_command("check", "silu")
    assert code == 1 and "elements are wrong" in out and "0 passed, 1 failed" in out


def test_check_fails_for_an_error_without_a_message(zoo_command, small_silu):
    def broken(x):
        raise AssertionError

    small_silu(fn=broken)
    code, out, _ = zoo_command("check", "silu")
    assert code == 1 and "0 passed, 1 failed" in out


def test_bench(zoo_command, small_silu):
    (row,) = json.loads(zoo_command("bench", "silu", "--json", "--rounds", 1)[1])["results"]
    assert row["ratio"] == pytest.approx(row["seconds"] / row["peer_seconds"])
    assert "ratio" in zoo_command("bench", "silu", "--rounds", 1)[1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["check", "matmull"], "Did you mean matmul?"),
        (["bench", "[red]x"], "no operator called '[red]x'"),
        (["check", "--dtype", "int8"], "--dtype must be one of"),
        (["compile", "--chip", "h1000"], "chip must be one of"),
        (["compile", "--env", "nowhere"], "no compiler environment in nowhere"),
        (["compile", "--shape", "8"], "name one operator"),
        (["compile", "nowhere.py:f", "--shape", "8"], "There is no file nowhere.py"),
        (["compile", "kernel.py"], "as FILE.py:FUNCTION"),
        (["compile", "matmul", "--shape", "8x8"], "missing 1 required positional argument"),
        (["compile", "silu", "--shape", "8x-1"], "--shape must look like"),
        (["compile", "silu", "--shape", "8:float8"], "The type in --shape must be one of"),
        (["compile", "silu", "--option", "dim=1"], "needs --shape"),
        (["compile", "silu", "--shape", "8", "--option", "dim"], "--option must look like"),
        (["compile", "silu", "--shape", "a=8", "--option", "a=1"], "a is given more than once"),
        (["new", "my-op"], "small letters, digits and inner underscores"),
        (["new", "../up"], "small letters, digits and inner underscores"),
        (["new", "matmul"], "taken by an operator"),
        (["new", "class"], "taken by Python"),
        (["new", "random"], "taken by Python"),
        (["new", "typer"], "taken by an installed module"),
        (["new", "jnp"], "taken by a variable"),
    ],
)
def test_bad_input_gets_one_line(zoo_command, args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, err = zoo_command(*args)
    assert (code, out) == (2, "") and message in err and err.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["matmul", "--shape", "2x3", "--shape", "4x5"], "(2, 3) and (4, 5)"),
        (["silu", "--shape", "8", "--max-seconds", "nan"], "max_seconds must be a number above 0"),
        (["silu", "--shape", "999999999x999999999"], "MemoryError"),
    ],
)
def test_tune_refuses_bad_input(zoo_command, args, message):
    code, out, err = zoo_command("tune", *args)
    assert (code, out) == (2, "") and message in err.splitlines()[-1]


@pytest.mark.slow
def test_tune_takes_shapes_types_and_options(zoo_command, tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    call = ["softmax", "--shape", "4x6", "--dtype", "bfloat16", "--option", "dim=-1", "--max-seconds", 0.01]
    (result,) = json.loads(zoo_command("tune", *call, "--grad", "--json")[1])["results"]
    assert (result["case"], result["speedup"]) == ("bfloat16[4, 6], dim=-1", 1)
    assert len(result["kernels"]) == 2 and "softmax_backward" in (tmp_path / "tiles.json").read_text()
    assert "The default stays" in zoo_command("tune", *call)[1]


def test_compile_explains_a_function_in_a_file(zoo_command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    file = tmp_path / "my kernels.py"
    file.write_text(
        "import jax, zoo\n"
        "print('this must not spoil the JSON')\n"
        "def kernel(x_ref, out_ref): out_ref[...] = jax.numpy.sort(x_ref[...]) + 1\n"
        "def add_one(x): return zoo.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)\n"
    )
    call = ["compile", f"{file}:add_one", "--shape", "3x5", "--lower-only", "--chip", "v5e", "--chip", "h100"]
    code, out, err = zoo_command(*call, "--json")
    tpu, gpu = json.loads(out)["results"]
    assert code == 1 and "TPU" in tpu["cause"] and "GPU" in gpu["cause"] and "compilers did not run" in err
    assert "Fix: Sort before the launch" in zoo_command(*call)[1]
    assert "has no cases" in zoo_command("check", f"{file}:add_one")[2]
    assert "no function called add_two" in zoo_command("tune", f"{file}:add_two")[2]


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for the compilers is a shell script")
def test_compile_starts_its_worker_offline_and_survives_a_crash(zoo_command, small_silu, tmp_path):
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.write_text(
        f"#!/bin/sh\nenv > {tmp_path}/env\ncat > /dev/null\necho '{{\"error\": null}}'\nkill -ABRT $$\n"
    )
    python.chmod(0o755)
    code, out, _ = zoo_command("compile", "silu", "--env", tmp_path, "--chip", "v5e", "--jobs", 1, "--json")
    assert code == 1
    assert [bool(row["error"]) for row in json.loads(out)["results"]] == [False, True, False]
    assert {f"{name}={value}" for name, value in chips.OFFLINE.items()} <= set(
        (tmp_path / "env").read_text().split()
    )


@pytest.mark.triton
def test_compile_reports_each_kernel_on_a_gpu(zoo_command):
    call = ["compile", "matmul", "--shape", "1024x256", "--shape", "256x1024", "--chip", "a10"]
    code, out, _ = zoo_command(*call)
    assert code == 0
    assert "matmul: 128 programs of 4 warps, 49.2 kB of shared memory, no spills, mma, loads" in out
    (kernel,) = json.loads(zoo_command(*call, "--lower-only", "--json")[1])["results"][0]["kernels"]
    assert (kernel["programs"], kernel["shared_memory"]) == (128, None)


def test_doctor_says_which_route_a_gpu_has(monkeypatch):
    for has_extra, is_old, status in [(True, False, "ok"), (False, True, "note"), (False, False, "problem")]:
        monkeypatch.setattr(doctor.launch, "has_jax_triton", lambda has_extra=has_extra: has_extra)
        monkeypatch.setattr(doctor.fallback, "IS_AVAILABLE", is_old)
        finding = doctor.gpu_finding()
        assert finding.status == status and (".[gpu]" in finding.fix) != has_extra


def test_doctor_reports_a_healthy_installation(zoo_command):
    code, out, _ = zoo_command("doctor")
    assert code == 0 and "native" in out and "matches its reference" in out
    assert machine.host().name in out and "threads" in out


def test_doctor_says_how_to_mend_mismatches():
    installed = {"pallas-zoo": "0.1.0", "jax": "0.9.0", "jaxlib": "0.8.1", "jax-cuda13-plugin": "0.9.0"}
    findings = {finding.subject: finding for finding in doctor.version_findings(installed)}
    assert findings["jax"].status == "problem" and ">=0.10.2" in findings["jax"].fix
    assert findings["jaxlib"].status == "problem" and 'pip install "jaxlib==0.9.0"' in findings["jaxlib"].fix
    assert findings["jax-cuda13-plugin"].status == "ok"
    assert ".[lessons]" in findings["lessons extra"].fix


def test_doctor_notices_a_clone_that_is_not_installed():
    *_, finding = doctor.version_findings({"jax": "0.10.2"})
    assert (finding.subject, finding.status) == ("pallas-zoo", "problem") and "pip install ." in finding.fix


def test_a_missing_extra_is_named():
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[lessons\]"'):
        require("lessons", "json", "a_module_that_is_not_installed")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder to install packages into. Afterwards, this process forgets them."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))
    yield folder
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


def install(project, site):
    pytest.importorskip("hatchling")
    # Without --no-deps: there is no index, so this also shows that nothing would be fetched.
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, project], check=True)
    importlib.invalidate_caches()


def passes_its_tests(project, *options):
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", project, *options]
    return subprocess.run(command).returncode == 0


@pytest.mark.slow
def test_a_new_operator_installs_and_appears_in_every_command(zoo_command, site, tmp_path):
    code, out, _ = zoo_command("new", "my_op")
    assert code == 0 and "--editable ./my_op" in out
    assert "no operator called" in zoo_command("check", "my_op")[2]
    install(tmp_path / "my_op", site)

    assert passes_its_tests(tmp_path / "my_op")  # one of which is `zoo check my_op`, in a new process
    listed = json.loads(zoo_command("list", "--json")[1])["results"]
    assert {"operator": "my_op", "family": "custom", "summary": "The squared ReLU."} in listed
    for command in (["bench", "--rounds", 1], ["tune", "--max-seconds", 0.01], ["compile", "--lower-only"]):
        code, out, _ = zoo_command(*command, "my_op", "--json")
        assert code == 0 and json.loads(out)["results"][0]["operator"] == "my_op"

    (tmp_path / "my_op" / "README.md").write_text("mine")
    assert "already exists" in zoo_command("new", "my_op")[2]
    assert (tmp_path / "my_op" / "README.md").read_text() == "mine"


@pytest.mark.slow
def test_the_worked_example(zoo_command, site):
    """`zoo check block_conv2d` runs all its cases. Here the first stands for them, on each target's tiles."""
    install(EXAMPLE, site)
    assert passes_its_tests(EXAMPLE, "-k", "not every_case")
    code, out, _ = zoo_command(
        "compile", "block_conv2d", "--lower-only", "--dtype", "float16", "--chip", "v5e"
    )
    assert code == 0 and "2 passed" in out
    op = registry.find("block_conv2d")
    assert compiler.compile_all(compiler.plan([op], ["h100"])[:1], {})[0].kernels
    for platform, cap in [("cpu", 8), ("tpu", None), ("gpu", None)]:
        with emulated(platform).pinned():
            assert len(check_case(op, op.cases.checks[0].using(max_tile=cap)).comparisons) == 3


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import a_module_that_is_missing", "ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def silu(x): return x", "not a function decorated with @zoo.operator"),
        (
            "import zoo\n"
            "cases = zoo.Cases([zoo.Case('a')], [zoo.Case('b')])\n"
            "@zoo.operator(reference=abs, cases=cases, flops=len)\n"
            "def silu(x): return x",
            "already an operator called silu",
        ),
    ],
)
def test_a_broken_plug_in_gives_a_warning(zoo_command, site, source, message):
    (site / "broken.py").write_text(source)
    (about := site / "broken-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[pallas_zoo.operators]\nmine = broken:silu\n")
    code, out, err = zoo_command("list", "--json")
    assert code == 0 and len(json.loads(out)["results"]) > 60 and registry.find("silu").is_built_in
    assert err.startswith("zoo: warning: The plug-in mine") and message in err and err.count("\n") == 1
    assert any(message in finding.fix for finding in doctor._tool_findings())
