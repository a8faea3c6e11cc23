import json
import shutil
from pathlib import Path

import pytest

RELEASE = Path(__file__).with_name("0.1.0")  # what record.py wrote, on commit 63b4402


@pytest.fixture(scope="session")
def recorded():
    return RELEASE


@pytest.fixture(scope="session")
def expected():
    return json.loads((RELEASE / "expected.json").read_bytes())


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Work in a copy of the release's files, which is also the cache folder and the data folder."""
    folder = shutil.copytree(RELEASE, tmp_path / "release")
    monkeypatch.chdir(folder)
    for name in ("ZOO_CACHE_DIR", "ZOO_DATA_DIR"):
        monkeypatch.setenv(name, str(folder))
    return folder
