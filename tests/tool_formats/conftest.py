import pytest

from tests.support.gateway.formats import source_of
from tests.support.gateway.templates import FORMATS


@pytest.fixture(params=FORMATS)
def source(request, shared):
    return source_of(request.param, shared)
