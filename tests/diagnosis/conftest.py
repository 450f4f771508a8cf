import pytest


@pytest.fixture(params=["at_once", "late"])
def is_late(request):
    """Runs a training with its steps judged as on a CPU, and again as on CUDA."""
    if request.param == "late":
        request.getfixturevalue("as_on_cuda")
    return request.param == "late"
