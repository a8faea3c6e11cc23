"""`python -m recipes.infer generate` and `chat`."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from PIL import Image
from typer.testing import CliRunner

from recipes.infer import LLM
from recipes.infer.__main__ import app
from recipes.infer.engine import Engine
from recipes.infer.text.prompts import read_prompts


def generate(folder, *arguments):
    return CliRunner().invoke(app, ["generate", "--model", str(folder), *arguments], catch_exceptions=False)


@pytest.mark.slow
def test_stdout_holds_only_the_text(llm, folder):
    sampling = ["--temperature=0.9", "--seed=3", "--top-k=50", "--top-p=0.8", "--ignore-eos"]
    result = generate(folder, "Hello", "--max-new-tokens=20", *sampling)
    (expected,) = llm.generate("Hello", 20, 0.9, True, seed=3, top_k=50, top_p=0.8)
    assert result.exit_code == 0
    assert result.stdout_bytes.decode() == expected.text + "\n"


@pytest.mark.slow
def test_a_file_of_prompts(llm, folder, tmp_path):
    records = [{"id": 7, "prompt": "Two\nlines"}, {"prompt": "Café"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    lines = generate(folder, f"--file={tmp_path / 'p.jsonl'}", "--max-new-tokens=5").stdout.splitlines()
    assert [json.loads(line) for line in lines] == [
        {"input": record, "text": llm.generate(record["prompt"], 5)[0].text, "finish_reason": "length"}
        for record in records
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("p.txt", ["Café ", "", "a\u2028b"]),
        ("p.JSONL", ['{"prompt": "Café"}', " ", '"a\u2028b"']),
        ("p.jsonl.txt", ['{"prompt": "Café"}', "", '{"prompt": "a\u2028b"}', ""]),
    ],
)
def test_files_as_people_save_them(tmp_path, encoding, end, name, lines):
    (tmp_path / name).write_bytes(end.join(lines).encode(encoding))
    assert read_prompts(tmp_path / name) == {1: {"prompt": "Café"}, 3: {"prompt": "a\u2028b"}}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "holds no prompt"),
        (b'"Caf\xe9"', "not UTF-8 text, at byte 4"),
        (b'"a"\n{"prompt": "b"', "line 2: .*not JSON"),
        (b'{"text": "a"}', 'line 1: .*no "prompt"'),
        (b'{"prompt": 5}', "line 1: .*must be a string"),
        (b'"a"\n\n"' + b"a" * 601 + b'"', "line 3: .*601 tokens.*holds 600"),
    ],
)
def test_a_bad_file_names_the_line(folder, tmp_path, data, message):
    (tmp_path / "p.jsonl").write_bytes(data)
    result = generate(folder, f"--file={tmp_path / 'p.jsonl'}")
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(message, result.stderr)


@pytest.mark.slow
def test_a_conversation_remembers_until_the_context_is_full(llm, chat_folder):
    arguments = ["chat", f"--model={chat_folder}", "--system=Be brief", "--max-new-tokens=4"]
    result = CliRunner().invoke(app, arguments, f"Hi\n\nWhy?\n{'x' * 545}\n", catch_exceptions=False)

    def answer(turns):
        return llm.generate(f"system:Be brief<end>{turns}<end>assistant:", 4)[0].text

    first = answer("user:Hi")
    answers = [first, answer(f"user:Hi<end>assistant:{first}<end>user:Why?"), answer("user:" + "x" * 545)]
    assert result.stdout_bytes.decode() == "\n".join(answers) + "\n"
    assert "oldest 4 messages are forgotten" in result.stderr
    assert "cut off after 4 tokens" in result.stderr
    assert CliRunner().invoke(app, [*arguments, "Hi"]).stdout_bytes.decode() == first + "\n"
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert LLM(chat_folder).chat(messages, 4).text == first


def test_chat_without_a_template(folder):
    result = CliRunner().invoke(app, ["chat", f"--model={folder}"])
    assert result.exit_code == 1
    assert "no chat template" in result.stderr


@pytest.mark.slow
def test_compiled_code_is_kept_unless_the_user_has_chosen(tmp_path):
    program = """if True:
        import jax
        from recipes.infer.code_cache import keep_compiled_code
        jax.config.update("jax_compilation_cache_dir", "theirs")
        keep_compiled_code()
        assert jax.config.jax_compilation_cache_dir == "theirs"
        jax.config.update("jax_compilation_cache_dir", None)
        jax.numpy.ones(3)  # something has been compiled before, as in a notebook
        keep_compiled_code()
        jax.jit(lambda x: x + 1)(1)
    """
    others = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    ours = {"ZOO_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    subprocess.run([sys.executable, "-c", program], env=others | ours, check=True)
    assert any((tmp_path / "compiled").iterdir())


@pytest.mark.slow
def test_a_cache_that_is_damaged_is_mended_and_one_that_is_unwritable_is_quiet(tmp_path):
    program = """if True:
        import jax, resource, sys, warnings
        from recipes.infer.code_cache import keep_compiled_code
        keep_compiled_code()
        if sys.argv[1:]:  # permissions would not stop root
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        jax.jit(lambda x: x + 1)(1)
        warnings.warn("another warning")
    """
    others = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    ours = {"ZOO_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def start(*args):
        command = [sys.executable, "-c", program, *args]
        done = subprocess.run(command, env=others | ours, capture_output=True, text=True, check=True)
        assert "another warning" in done.stderr and done.stderr.count("Warning") == 1, done.stderr

    start()
    (entry,) = (tmp_path / "compiled").iterdir()
    entry.write_bytes(entry.read_bytes()[:20])
    start("unwritable")
    start()
    assert entry.stat().st_size > 20


def test_markup_stays_text(folder, monkeypatch):
    monkeypatch.setattr(Engine, "stream", lambda *_, **__: iter(["[bold]a", "[/b] :smile:"]))
    assert generate(folder, "Hello").stdout == "[bold]a[/b] :smile:\n"


def test_silence_is_explained(folder, monkeypatch):
    monkeypatch.setattr(Engine, "stream", lambda *_, **__: iter([]))
    assert "added no text" in generate(folder, "Hello").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "prompt is empty"),
        ([], "Give a prompt or --file"),
        (["Hello", "--file", __file__], "not both"),
        (["--file=no-such.txt"], "no-such.txt"),
        (["Hello", "--top-p=2"], "top_p must be"),
        (["Hello", "--max-new-tokens=600"], "make 605, but the model's context holds 600"),
        (["Hello", "--max-new-tokens=many"], "--max-new-tokens"),
        (["Hello", "--temperature=-1"], "temperature must be"),
        (["Hello", "--dtype=float8"], "dtype must be"),
        (["Hello", "--model=./no/such/folder"], "'./no/such/folder' is not a folder"),
        (["Hello", "--model", __file__], "is a file"),
    ],
)
def test_bad_input_gets_one_line(folder, arguments, message):
    result = generate(folder, *arguments)
    assert result.exit_code != 0
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert message in line


def run_without(package, code, *arguments):
    program = f"import runpy, sys; sys.modules[{package!r}] = None; {code}"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "package"), [("generate", "tokenizers"), ("classify", "safetensors")])
def test_a_missing_extra_gets_one_line(tmp_path, command, package):
    Image.new("RGB", (8, 8)).save(photo := tmp_path / "a.png")
    code = "runpy.run_module('recipes.infer', run_name='__main__')"
    result = run_without(package, code, command, photo, "--model", tmp_path)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"need {package}" in line and 'pip install ".[recipes]"' in line


@pytest.mark.slow
def test_a_missing_extra_is_named_in_python_too():
    result = run_without("jinja2", "from recipes.infer import LLM")
    assert 'pip install ".[recipes]"' in result.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["Ctrl-C", "closed pipe"])
def test_stopping_early_is_quiet(save, stop):
    command = [sys.executable, "-m", "recipes.infer", "generate", "H", "--ignore-eos", "--temperature=9"]
    command += ["--max-new-tokens=30000", "--model", save(max_position_embeddings=2**15)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        if stop == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() in (1, 130, -signal.SIGINT)
