"""Models by their Hugging Face names."""

import json
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api

from attention_service.plan import command as plan
from benchmarks.support.rewrite import rewrite
from moesplit import MoesplitError, Unavailable
from moesplit.config.tools import PlanConfig
from moesplit.host import system
from moesplit.hub import calls
from moesplit.hub.resolve import resolve_model
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.companions import find_companion
from moesplit.weights.expert_layers import ExpertLayer
from tests.support.models.hub import NAME, running_hub

Q4_PARTS = [f"Q4_K_M/M-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]
OTHERS = ["M-Q4_K_S.gguf", "M-UD-Q4_K_XL.gguf", "m.f16.gguf", "M-BF16.gguf", "mmproj-F16.gguf"]
OTHERS += [
    "eagle3-M-Q8_0.gguf",
    "M-IQ1_S-imatrix.gguf",
    "imatrix.gguf",
    "Q2_K/M.Q2_K.gguf-00001-of-00001.gguf",
]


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
        ("IQ1_S", ["M-IQ1_S-imatrix.gguf"]),
        ("Q2_K", ["Q2_K/M.Q2_K.gguf-00001-of-00001.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("M-Q4_K_S.gguf", ["M-Q4_K_S.gguf"]),
    ],
)
def test_just_the_named_quantisation_is_downloaded(quant, files, hub, caplog):
    path = resolve_model(f"{NAME}:{quant}")

    assert hub.fetched == [*files, "mmproj-F16.gguf"]
    assert path.read_text() == files[0] and find_companion(path, "mmproj").name == "mmproj-F16.gguf"
    assert (
        -1
        < caplog.text.find("of disk")
        < caplog.text.find("of memory")
        < caplog.text.find(f"downloading {files[0]}")
    )


@pytest.mark.parametrize(
    ("suffix", "problem"), [("", "several quantisations"), (":Q8_0", "no Q8_0")]
)
def test_without_a_clear_choice_the_quantisations_are_listed(suffix, problem, hub):
    with pytest.raises(
        MoesplitError, match=f"has {problem}; name one of these as {NAME}:QUANT"
    ) as error:
        resolve_model(NAME + suffix)

    assert all(f" {q} (" in str(error.value) for q in ["Q4_K_M", "UD-Q4_K_XL", "f16", "BF16"])
    assert "mmproj" not in str(error.value) and not hub.fetched


def test_one_of_each_kind_of_companion_comes_along_and_is_found_again(hub):
    model = "no-ple-M-Q4_K_M.gguf"
    wanted = {"mtp": "mtp-M-Q4_K_M.gguf", "ple": "ple-M-Q8_0.gguf"}
    hub.files = {name: name.encode() for name in [model, *wanted.values(), "mtp-M-BF16.gguf"]}

    path = resolve_model(f"{NAME}:Q4_K_M")

    assert sorted(hub.fetched) == sorted([model, *wanted.values()])
    assert {kind: find_companion(path, kind).name for kind in wanted} == wanted


def test_a_download_serves_without_the_hub_once_it_is_whole(hub, monkeypatch):
    hub.files = {name: name.encode() for name in Q4_PARTS}
    first = resolve_model(NAME)
    first.with_name(first.name.replace("00001-", "00002-")).unlink()
    first = resolve_model(f"{NAME}:Q4_K_M")
    assert len(list(first.parent.iterdir())) == 2

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert (
        resolve_model(f"{NAME}:Q4_K_M")
        == resolve_model(f"{NAME}:K_M")
        == resolve_model(NAME)
        == first
    )


def test_a_download_that_cannot_fit_does_not_start(hub, monkeypatch):
    hub.claimed_sizes = {"M-BF16.gguf": 10**15}
    with pytest.raises(MoesplitError, match=f"needs 909.5 TiB of disk.*{NAME}:QUANT"):
        resolve_model(f"{NAME}:BF16", holds_experts=False)
    monkeypatch.setattr(system, "memory_limit", lambda: 10)
    with pytest.raises(MoesplitError, match=r"of memory \(10 B available\), so nothing"):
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


def test_files_in_raw_pieces_are_explained(hub, tmp_path):
    pieces = ["M.Q8_0.gguf.part1of2", "M.Q8_0.gguf.part2of2"]
    hub.files = dict.fromkeys([*pieces, "M.IQ1_S.gguf"], b"GGUF")
    (tmp_path / pieces[0]).write_bytes(b"GGUF")

    for model in (NAME, f"{NAME}:Q8_0", tmp_path, tmp_path / pieces[0]):
        with pytest.raises(MoesplitError, match=r"cat M\.Q8_0\.gguf\?\* > M\.Q8_0\.gguf"):
            Checkpoint(resolve_model(str(model)))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"granitemoe.expert_count": None}, "is a dense model"),
        ({"tokenizer.ggml.pre": "novel"}, "has .*'novel'"),
        ({"granitemoe.attention.head_count": 5}, ".*(head|shape)"),
        ({"granitemoe.rope.scaling.type": "novel"}, ".*novel"),
        ({"tokenizer.ggml.merges": None}, "lacks .*merges"),
    ],
)
def test_a_model_that_cannot_be_run_is_not_downloaded(metadata, message, hub, tiny, tmp_path):
    hub.files = {"M-F32.gguf": rewrite(tiny.gguf, tmp_path / "x.gguf", metadata).read_bytes()}
    hub.gives_ranges = True

    with pytest.raises(MoesplitError, match=f"^{NAME}: M-F32.gguf {message}"):
        resolve_model(NAME)
    assert not hub.fetched


def test_plan_downloads_nothing_and_a_node_only_its_parts(hub, tiny, parts, capsys):
    outputs = []
    for model in (NAME, str(tiny.gguf)):
        plan.run(PlanConfig(model=model, nodes=((1 << 30, 1.0),) * 2, device_memory=1 << 30))
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != "" and not hub.fetched

    path = resolve_model(NAME, False, range(2, 3))
    assert ExpertLayer.find(Checkpoint(path, lazily=True), 2) and len(hub.fetched) < len(parts)


@pytest.fixture
def pauses(monkeypatch):
    """Those between attempts, which are noted and skipped."""
    noted = []
    monkeypatch.setattr(calls, "time", SimpleNamespace(sleep=noted.append, time=lambda: 0))
    return noted


@pytest.fixture
def parts(hub, tiny, llama, tmp_path):
    parts = llama.split(tiny.gguf, tmp_path / "parts", "--split-max-tensors", 7)
    hub.files = {part.name: part.read_bytes() for part in parts}
    hub.gives_ranges = True
    return parts


def on_ranges(*troubles):
    left = list(troubles)
    is_first = lambda request: "Range" in request.headers and "00001-of" in request.path  # noqa: E731
    return lambda request: left.pop(0) if left and is_first(request) else None


def test_passing_failures_are_waited_out_for_as_long_as_the_hub_asks(hub, parts, pauses):
    hub.trouble = on_ranges((429, "17"), (503, None), (429, "Thu, 01 Jan 1970 00:01:00 GMT"))

    resolve_model(NAME, False, range(2, 3))

    assert pauses == [17, 2, 60]
    assert 0 < len(hub.fetched) < len(parts)


@pytest.mark.parametrize(
    ("troubles", "cause"),
    [([(429, "1")] * 9, "429"), ([(429, "86400")], "a pause of 86400 s"), ([(403, None)], "403")],
)
def test_headers_that_cannot_be_had_never_enlarge_a_download(troubles, cause, hub, parts, pauses):
    hub.trouble = on_ranges(*troubles)

    with pytest.raises(Unavailable, match=cause):
        resolve_model(NAME, False, range(2, 3))

    assert not hub.fetched
    assert len(pauses) == min(4, len(troubles) - 1)


def test_nor_does_a_server_that_gives_no_ranges(hub, parts):
    hub.gives_ranges = False

    with pytest.raises(MoesplitError, match=r"which parts .* have these --layers"):
        resolve_model(NAME, False, range(2, 3))

    assert not hub.fetched


@pytest.mark.parametrize("where", ["models/someone/model$", "/tree/", "00002-of"])
def test_a_silent_hub_is_given_up(where, hub, parts, pauses, monkeypatch):
    monkeypatch.setattr(calls, "TIMEOUT_S", 0.5)
    silences = ["silence"]
    hub.trouble = lambda request: re.search(where, request.path) and silences and silences.pop()

    assert resolve_model(NAME).exists()
    assert not silences


def test_a_node_with_some_layers_starts_again_offline(hub, parts, monkeypatch):
    path = resolve_model(NAME, False, range(2, 3))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    for model in (NAME, f"{NAME}:{parts[0].name}"):
        assert resolve_model(model, False, range(2, 3)) == path
    with pytest.raises(Unavailable, match="offline"):
        resolve_model(NAME, False, range(1))


@pytest.mark.parametrize("revision", ["b" * 40, "v1.0", "refs/pr/7"])
def test_a_revision_gives_its_own_files_also_offline(revision, hub, monkeypatch):
    hub.older = {"b" * 40: {"M-Q4_K_S.gguf": b"old"}}
    hub.tags = dict.fromkeys(["v1.0", "refs/pr/7"], "b" * 40)
    models = f"{NAME}@{revision}:Q4_K_S", f"{NAME}:Q4_K_S"

    paths = [resolve_model(model) for model in models]

    assert [path.read_text() for path in paths] == ["old", "M-Q4_K_S.gguf"]
    with pytest.raises(MoesplitError, match="no such branch, tag or commit"):
        resolve_model(f"{NAME}@v2:Q4_K_S")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [resolve_model(model) for model in models] == paths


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


def test_a_checkpoint_whose_tokenizer_cannot_be_read_costs_no_weights(checkpoint, hub):
    del hub.files["tokenizer.json"]

    with pytest.raises(MoesplitError, match="has no tokenizer"):
        resolve_model(NAME)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


def test_each_revision_of_a_checkpoint_has_its_own_conversion(checkpoint, hub, monkeypatch):
    hub.older = {"b" * 40: hub.files}
    hub.tags = {"v1": "b" * 40}

    path = resolve_model(f"{NAME}@v1")

    assert path.name == f"someone--model@{'b' * 40}-Q8_0.gguf"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model(f"{NAME}@v1") == resolve_model(f"{NAME}@{'b' * 40}") == path


def test_a_refused_file_is_not_asked_for_again(hub, pauses):
    hub.trouble = lambda request: request.command == "HEAD" and (403, None)

    with pytest.raises(Unavailable, match="403"):
        resolve_model(f"{NAME}:Q4_K_S")

    assert pauses == []


def test_the_main_branch_is_the_default_one(hub, monkeypatch):
    hub.tags = {"main": hub.commit}
    path = resolve_model(f"{NAME}@main:Q4_K_S")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert resolve_model(f"{NAME}:Q4_K_S") == resolve_model(f"{NAME}@main:Q4_K_S") == path


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"intermediate_size": 32}, "config.json implies"),
        ({"num_experts_per_tok": 40}, "40"),
    ],
)
def test_a_checkpoint_is_judged_by_its_headers_as_its_conversion_would_be(
    change, cause, checkpoint, hub
):
    hub.gives_ranges = True
    hub.files["config.json"] = json.dumps(json.loads(checkpoint["config.json"]) | change).encode()

    with pytest.raises(MoesplitError, match=cause) if cause else nullcontext():
        resolve_model(NAME)

    assert any(name.endswith(".safetensors") for name in hub.fetched) == (cause is None)
