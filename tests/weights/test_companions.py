"""Which of the files beside a model are its own."""

import pytest

from moesplit.weights.companions import find_companion
from moesplit.weights.gguf_names import companion_among

MODEL, OTHER = "Qwen3.5-35B-A3B-UD-Q4_K_XL-00001-of-00002.gguf", "Qwen3-VL-30B-A3B-Q8_0.gguf"


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ("mmproj-F16.gguf", ["mmproj-F32.gguf", "mmproj-Qwen3-VL-30B-A3B-F16.gguf"]),
        ("mmproj-Qwen_Qwen3.5-35B-A3B-f16.gguf", [OTHER, "mmproj-F16.gguf"]),
        ("Qwen3.5-35B-A3B.mmproj-f16.gguf", [OTHER, "mmproj-Qwen3.5-35B-A3B-Base-f16.gguf"]),
        ("mmproj-model-f16.gguf", [OTHER]),
        ("mmproj-as-it-was-published.gguf", []),
        (None, [OTHER, "mmproj-Qwen3-VL-30B-A3B-F16.gguf"]),
    ],
)
def test_a_file_with_another_models_name_comes_last_or_not_at_all(wanted, others):
    own = [wanted] if wanted else []

    assert companion_among([MODEL, *others, *own], MODEL, "mmproj") == own


def test_a_link_leads_to_the_files_beside_its_target(tmp_path):
    (store := tmp_path / "store").mkdir()
    for name in "m.gguf", "mtp-m.gguf":
        (store / name).touch()
    (link := tmp_path / "current.gguf").symlink_to("store/m.gguf")

    assert find_companion(link, "mtp") == store / "mtp-m.gguf"
