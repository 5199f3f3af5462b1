import functools

import pytest

from truestep.verify.embedding import built_in


@pytest.fixture(params=built_in.paths("cpu"), ids=lambda path: path.split()[0])
def make(request):
    """Builds a module. A test that uses this runs on every back end."""
    if "triton" in request.param:
        pytest.importorskip("triton")
    return functools.partial(built_in.build, request.param)
