import pytest

from tests.support.buffers import KINDS, memory_of


@pytest.fixture(params=KINDS)
def memory(request):
    with memory_of(request.param) as memory:
        yield memory
