import pytest

from tests.lessons.answers import NOTEBOOKS, read


def pytest_generate_tests(metafunc):
    if "notebook_path" in metafunc.fixturenames:
        metafunc.parametrize("notebook_path", NOTEBOOKS.values(), ids=lambda path: path.stem)


@pytest.fixture
def notebook(notebook_path):
    return read(int(notebook_path.name[:2]))
