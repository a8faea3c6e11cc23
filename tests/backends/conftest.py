import pytest

import zoo


@pytest.fixture(params=["runner", "native"])
def on_cpu(request):
    """For what the simulator refuses or leaves undefined."""
    with zoo.config(target=request.param):
        yield
