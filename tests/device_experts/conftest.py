import pytest

from tests.support.device_experts.parts import write_experts


@pytest.fixture(scope="session")
def file(tmp_path_factory):
    """Four layers of eight experts, in two sizes."""
    types = [("F32", "F32", "F32"), ("F32", "F32", "F16")] * 2
    return write_experts(tmp_path_factory.mktemp("experts") / "model.gguf", types)
