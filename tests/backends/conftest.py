import pytest

import zoo

TRITON = pytest.param("gpu-interpret", marks=pytest.mark.triton)


@pytest.fixture(params=["runner", "native", pytest.param("tpu-interpret", marks=pytest.mark.slow), TRITON])
def everywhere(request, simulator):
    with zoo.config(target=request.param):
        yield


@pytest.fixture(params=["native", TRITON])
def compiler(request):
    """The target of each of our two compilers."""
    return request.param


@pytest.fixture(params=["runner", "native", TRITON])
def on_cpu(request):
    """For what the simulator refuses or leaves undefined."""
    with zoo.config(target=request.param):
        yield request.param
