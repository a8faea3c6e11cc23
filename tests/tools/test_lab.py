import contextlib
import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from http.client import HTTPConnection

import nbformat
import pytest
import websocket
from typer.testing import CliRunner

from zoo.backends.extras import MissingExtraError
from zoo.cli import app, lab
from zoo.cli.lab import MANIFEST, Copied, copy_lessons, open_lab

ONE, TWO = "1-stage/01-one.ipynb", "1-stage/02-two.ipynb"
NEW = "1-stage/01-one-new.ipynb"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A small course that a test can upgrade."""
    source = tmp_path / "package"
    (source / "1-stage").mkdir(parents=True)
    for name in (ONE, TWO):
        (source / name).write_text("first edition")
    monkeypatch.setattr(lab, "originals", lambda: source)
    monkeypatch.setattr(lab, "_without_outputs", lambda content: content)
    return source


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my lessons é"


def upgrade(source, text="second edition"):
    for name in (ONE, TWO):
        (source / name).write_text(text)


def test_copies_notebooks_pictures_and_the_map_but_no_solutions(folder):
    copied = copy_lessons(folder)
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert files == {*copied.added, MANIFEST}
    assert {name.rsplit(".")[-1] for name in copied.added} == {"ipynb", "svg", "md"}
    assert copy_lessons(folder) == Copied([], [], [])


def test_a_copy_has_the_cells_and_none_of_their_outputs(folder):
    for name in copy_lessons(folder).added:
        if name.endswith(".ipynb"):
            copy, original = (nbformat.read(x / name, as_version=4) for x in (folder, lab.originals()))
            nbformat.validate(copy)
            assert [(x.source, x.metadata) for x in copy.cells] == [
                (x.source, {key: x.metadata[key] for key in x.metadata if key != "alt"})
                for x in original.cells
            ]
            assert not any(x.get("outputs") or x.get("execution_count") for x in copy.cells)


def test_an_upgrade_updates_untouched_files_and_keeps_changed_ones(source, folder):
    copy_lessons(folder)
    (folder / ONE).write_text("my answers")
    for edition in ("second edition", "third edition"):
        upgrade(source, edition)
        assert copy_lessons(folder) == Copied([], [TWO], [ONE], {ONE: NEW})
        assert [(folder / name).read_text() for name in (ONE, NEW, TWO)] == ["my answers", edition, edition]


def test_a_newer_version_comes_only_when_there_is_one_and_only_once(source, folder):
    copy_lessons(folder)
    (folder / ONE).write_text("my answers")
    assert copy_lessons(folder) == Copied([], [], [ONE])
    upgrade(source)
    copy_lessons(folder)
    (folder / NEW).unlink()
    assert copy_lessons(folder) == Copied([], [], [ONE]) and not (folder / NEW).exists()


def test_answers_in_the_newer_version_are_kept_too(source, folder, monkeypatch, capsys):
    monkeypatch.setattr(lab, "_serve", lambda options: 0)
    for name in (ONE, NEW):
        open_lab(folder)
        (folder / name).write_text(f"my answers in {name}")
        upgrade(source, f"the edition after {name}")
    open_lab(folder)
    assert (
        f"Kept your version of {ONE}. A newer one is beside it: 01-one-new-2.ipynb" in capsys.readouterr().out
    )
    assert [(folder / name).read_text() for name in (ONE, NEW)] == [f"my answers in {x}" for x in (ONE, NEW)]
    assert (folder / "1-stage/01-one-new-2.ipynb").read_text() == (source / ONE).read_text()


def test_a_file_that_was_there_first_is_kept(source, folder):
    (folder / ONE).parent.mkdir(parents=True)
    (folder / ONE).write_text("mine")
    assert copy_lessons(folder) == Copied([TWO], [], [ONE], {ONE: NEW})
    assert copy_lessons(folder).kept == [ONE]
    assert (folder / ONE).read_text() == "mine"


def test_a_renamed_lesson_comes_back_fresh(source, folder):
    copy_lessons(folder)
    (folder / ONE).rename(folder / "mine.ipynb")
    assert copy_lessons(folder).added == [ONE]


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe{", b"[]", b"{}", b'{"version": 1, "files": 3}', b"null"])
def test_a_damaged_manifest_loses_nothing(source, folder, damage):
    copy_lessons(folder)
    (folder / ONE).write_text("my answers")
    (folder / MANIFEST).write_bytes(damage)
    assert copy_lessons(folder) == Copied([], [], [ONE], {ONE: NEW})
    upgrade(source)
    assert copy_lessons(folder) == Copied([], [TWO], [ONE], {ONE: NEW})
    assert (folder / ONE).read_text() == "my answers"


def test_a_manifest_of_another_version_is_not_trusted(source, folder):
    copy_lessons(folder)
    manifest = json.loads((folder / MANIFEST).read_text())
    (folder / MANIFEST).write_text(json.dumps(manifest | {"version": 2}))
    upgrade(source)
    assert copy_lessons(folder).kept == [ONE, TWO]


def test_links_are_left_alone(source, folder, tmp_path):
    copy_lessons(folder)
    (folder / ONE).rename(tmp_path / "elsewhere")
    (folder / ONE).symlink_to(tmp_path / "elsewhere")
    (folder / TWO).unlink()
    (folder / TWO).symlink_to(tmp_path / "missing")
    upgrade(source)
    assert copy_lessons(folder).kept == [ONE, TWO]
    assert (folder / ONE).read_text() == "first edition"


def test_bad_folders(source, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        copy_lessons(tmp_path / "file")
    with pytest.raises(OSError, match="Cannot copy the lessons into"):
        copy_lessons(tmp_path / "file" / "inside")
    with pytest.raises(ValueError, match="originals"):
        copy_lessons(source)


def test_bad_port_copies_nothing(folder):
    result = CliRunner().invoke(app, ["lab", str(folder), "--port", "70000"])
    assert result.exit_code == 2 and "65535" in result.output
    assert not folder.exists()


def test_missing_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    with pytest.raises(MissingExtraError, match=r"\[lessons\]"):
        open_lab(folder)


@pytest.mark.slow
def test_serves_lesson_one_on_loopback_with_a_token_whatever_the_user_configured(folder, tmp_path):
    config, data, runtime = (tmp_path / name for name in ("config", "data", "runtime"))
    config.mkdir()
    # Another loopback address stands for "0.0.0.0", so that a failure here exposes nothing.
    careless = {"ServerApp": {"ip": "127.0.0.2"}, "IdentityProvider": {"token": ""}}
    for name in ("jupyter_server_config.json", "jupyter_lab_config.json"):
        (config / name).write_text(json.dumps(careless))
    (data / "kernels/python3").mkdir(parents=True)
    stale = {"argv": ["another-python"], "display_name": "stale", "language": "python"}
    (data / "kernels/python3/kernel.json").write_text(json.dumps(stale))
    env = os.environ | {
        "JUPYTER_CONFIG_DIR": str(config),
        "JUPYTER_DATA_DIR": str(data),
        "JUPYTER_RUNTIME_DIR": str(runtime),
        "JUPYTER_PREFER_ENV_PATH": "0",
        "JUPYTER_TOKEN": "weak",
        "PATH": os.defpath,  # as after `make lab`, which activates nothing
        "HOME": str(tmp_path),
    }
    for name in (".bashrc", ".profile"):
        (tmp_path / name).write_text(f"PATH={os.defpath}")
    notebook = next(name for name in copy_lessons(folder).added if "/01-" in name)
    (folder / "README.md").write_text("my notes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def get(path, method="GET"):
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.getheader("Location"), response.read()
        finally:
            connection.close()

    log = tmp_path / "log"
    command = [sys.executable, "-c", "from zoo.cli import main; main()", "lab", folder, "--no-browser"]
    command.append("--gpu")
    with log.open("w") as out:
        server = subprocess.Popen([*command, f"--port={port}"], env=env, stdout=out, stderr=out, cwd=tmp_path)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        assert get("/api/contents")[0] == 403
        assert get("/api/contents?token=weak")[0] == 403
        info = json.loads(next(runtime.glob("jpserver-*.json")).read_text())
        token = info["token"]
        assert info["hostname"] == "127.0.0.1"
        assert get(f"/api/contents/{notebook}?content=0&token={token}")[0] == 200
        kernels = json.loads(get(f"/api/kernelspecs?token={token}")[2])["kernelspecs"]
        assert kernels["python3"]["spec"]["argv"][0] == sys.executable
        assert f"http://127.0.0.1:{port}/lab/tree/{notebook}?token={token}" in log.read_text()
        assert "Kept your version of README.md" in log.read_text()

        name = json.loads(get(f"/api/terminals?token={token}", "POST")[2])["name"]
        address = f"ws://127.0.0.1:{port}/terminals/websocket/{name}?token={token}"
        with contextlib.closing(websocket.create_connection(address, timeout=60)) as terminal:
            terminal.send(json.dumps(["stdin", "pwd; which zoo python; echo device=$ZOO_LESSON_DEVICE\n"]))
            shown = ""
            while "device=gpu" not in shown:
                shown += str(json.loads(terminal.recv())[1])
        assert str(folder) in shown
        assert all(f"{sysconfig.get_path('scripts')}/{program}" in shown for program in ("zoo", "python"))
    finally:
        server.terminate()
        status = server.wait(timeout=60)
    assert status == 0
