"""Models by their Hugging Face names."""

import pytest
from huggingface_hub import constants, hf_api

from moesplit import MoesplitError, system
from moesplit.checkpoint import Checkpoint
from moesplit.sources import resolve_model
from tests.support.hub import NAME, running_hub

Q4_PARTS = [f"Q4_K_M/M-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]
OTHERS = ["M-Q4_K_S.gguf", "M-UD-Q4_K_XL.gguf", "m.f16.gguf", "M-BF16.gguf", "mmproj-F16.gguf"]


@pytest.fixture
def hub(tmp_path, monkeypatch, caplog):
    with running_hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("MOESPLIT_CACHE", str(tmp_path / "converted"))
        caplog.set_level("INFO")
        server.files = {name: name.encode() for name in [*Q4_PARTS, *OTHERS, "README.md"]}
        yield server


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("Q4_K_M", Q4_PARTS),
        ("q4_k_xl", ["M-UD-Q4_K_XL.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("M-Q4_K_S.gguf", ["M-Q4_K_S.gguf"]),
    ],
)
def test_just_the_named_quantisation_is_downloaded(quant, files, hub, caplog):
    path = resolve_model(f"{NAME}:{quant}")

    assert hub.fetched == files
    assert path.read_text() == files[0]
    assert (
        -1
        < caplog.text.find("of disk")
        < caplog.text.find("of memory")
        < caplog.text.find("downloading")
    )


@pytest.mark.parametrize(
    ("suffix", "problem"), [("", "several quantisations"), (":Q4_K", "no Q4_K")]
)
def test_without_a_clear_choice_the_quantisations_are_listed(suffix, problem, hub):
    with pytest.raises(
        MoesplitError, match=f"has {problem}; name one of these as {NAME}:QUANT"
    ) as error:
        resolve_model(NAME + suffix)

    assert all(f" {q} (" in str(error.value) for q in ["Q4_K_M", "UD-Q4_K_XL", "f16", "BF16"])
    assert "mmproj" not in str(error.value) and not hub.fetched


def test_a_download_serves_without_the_hub_once_it_is_whole(hub, monkeypatch):
    hub.files = {name: name.encode() for name in Q4_PARTS}
    first = resolve_model(NAME)
    first.with_name(first.name.replace("00001-", "00002-")).unlink()
    assert resolve_model(f"{NAME}:Q4_K_M") == first and len(list(first.parent.iterdir())) == 2

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert resolve_model(f"{NAME}:Q4_K_M") == resolve_model(NAME) == first


def test_a_download_that_cannot_fit_does_not_start(hub, monkeypatch):
    hub.claimed_sizes = {"M-BF16.gguf": 10**15}
    with pytest.raises(MoesplitError, match=f"needs 1,000,000.0 GB of disk.*{NAME}:QUANT"):
        resolve_model(f"{NAME}:BF16", holds_experts=False)
    monkeypatch.setattr(system, "memory_limit", lambda: 10)
    with pytest.raises(MoesplitError, match=r"of memory \(0.0 MB available\), so nothing"):
        resolve_model(f"{NAME}:Q4_K_M")
    assert not hub.fetched

    assert resolve_model(f"{NAME}:Q4_K_M", holds_experts=False).exists()


def test_a_repository_that_lacks_a_part_or_does_not_exist_says_so(hub):
    del hub.files[Q4_PARTS[1]]

    with pytest.raises(MoesplitError, match=f"lacks {Q4_PARTS[1]}"):
        resolve_model(f"{NAME}:Q4_K_M")
    with pytest.raises(MoesplitError, match="no such file, folder or public repository"):
        resolve_model("nobody/nothing")
    assert not hub.fetched


@pytest.fixture
def checkpoint(hub, tiny, tmp_path):
    """The hub holds a sharded checkpoint, whose files this returns, and other copies of it."""
    tiny.reference.save_pretrained(tmp_path / "source", max_shard_size="1MB")
    tiny.tokenizer.save_pretrained(tmp_path / "source")
    files = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    extras = ["model.safetensors", "original/model.safetensors", "original/config.json", "a.bin"]
    hub.files = files | dict.fromkeys(extras, b"unwanted")
    return files


@pytest.mark.parametrize(("suffix", "kind"), [("", "Q8_0"), (":bf16", "BF16")])
def test_of_a_checkpoint_only_what_its_index_names_is_fetched(suffix, kind, checkpoint, hub):
    path = resolve_model(NAME + suffix)

    assert sorted(hub.fetched) == sorted(checkpoint)
    assert Checkpoint.open_supported(path).tensors["blk.0.attn_q.weight"].type == kind
    assert path.name == f"someone--model-{kind}.gguf"


def test_a_checkpoint_that_cannot_fit_points_to_gguf_files(checkpoint, hub):
    hub.claimed_sizes = {name: 10**15 for name in checkpoint if name.endswith(".safetensors")}

    with pytest.raises(MoesplitError, match=r"nothing is downloaded.* as NAME:QUANT"):
        resolve_model(NAME)
    with pytest.raises(MoesplitError, match="has no GGUF files"):
        resolve_model(f"{NAME}:Q4_K_M")
    assert all(name.endswith(".json") for name in hub.fetched)
