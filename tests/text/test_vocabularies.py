"""Every kind of vocabulary, against llama.cpp and against the checkpoint's own tokenizer."""

import base64
import json
import random
import re
import shutil
import unicodedata

import gguf
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

from attention_service.text import slices
from attention_service.text.text_stream import TextStream
from attention_service.text.tokenizer import Tokenizer
from benchmarks.support.rewrite import rewrite
from moesplit.conversion.writer import convert
from moesplit.errors import MoesplitError
from moesplit.text.byte_level import token_bytes
from moesplit.text.pre_tokenizers import GEMMA_MARKUP, PRE_TOKENIZERS
from moesplit.text.special_tokens import DSML
from moesplit.v1.inference_pb2 import Piece
from moesplit.weights.checkpoint import Checkpoint

FRAGMENTS = [
    *[
        "the",
        "The",
        "THE",
        "camel",
        "Case",
        "'s",
        "'S",
        "'ll",
        "'RE",
        "é",
        "Été",
        "straße",
        "привет",
        "Мир",
        "漢字",
        "日本",
        "かな",
        "カナ",
        "한글",
        "ไทย",
        "हिन्दी",
    ],
    *[
        "1",
        "23",
        "4567",
        "٣٤",
        "½",
        ".",
        ",",
        "!?",
        "/",
        "//",
        "_",
        "-",
        "$",
        "(",
        ")",
        "#",
        "@",
        '"',
        "…",
        "。",
        "\N{FULLWIDTH COMMA}",
        "、",
        "عربي",
        "🙂",
    ],
    *(" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\N{NO-BREAK SPACE}"),
]


def texts(count, fragments=FRAGMENTS):
    chance = random.Random(count)
    return ["".join(chance.choices(fragments, k=chance.randint(1, 12))) for _ in range(count)]


@pytest.fixture(scope="module")
def trained():
    """Trained without splitting, so that its merges cross every boundary that a pattern draws."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(texts(4000), trainer)
    model = json.loads(bpe.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def write(path, pre, tokens, merges, controls=(), architecture="llama", **ids):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([*tokens, *controls])
    writer.add_token_types([1] * len(tokens) + [3] * len(controls))
    writer.add_token_merges([" ".join(merge) for merge in merges])
    for role, index in ids.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", index)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def encode(tokenizer, text):
    return tokenizer.encode([Piece(markup=text)])


@pytest.mark.parametrize("name", ["deepseek-llm", "llama-spm", "refact"])
def test_a_published_vocabulary_gives_the_expected_ids_and_its_text_back(name, shared):
    path = shared / f"vocab/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(Checkpoint(path))
    cases = (
        path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    lines = path.with_suffix(".gguf.out").read_text().splitlines()

    actual = [tokenizer.encode([Piece(text=text)]) for text in cases]

    assert len(actual) > 40
    assert actual == [[int(token) for token in line.split()] for line in lines]
    assert [tokenizer.decode(ids) for ids in actual] == cases


@pytest.mark.parametrize("name", ["deepseek-llm", "llama-spm"])
def test_a_published_vocabulary_cuts_other_text_as_llama_cpp_does(name, shared, llama):
    path = shared / f"vocab/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(Checkpoint(path))
    cases = texts(2000, [*FRAGMENTS, *tokenizer.control_ids, " " * 19, "aaa", "==="])
    if name == "llama-spm":  # it adds a space after a control token even where there is one
        cases = [text for text in cases if "> " not in text]

    assert [encode(tokenizer, text) for text in cases] == llama.tokens(path, cases)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_llama_cpp_does(pre, trained, llama, tmp_path):
    pre = pre.replace("pixtral", "tekken")  # conda-forge's build takes the first for Llama 3's
    path = write(tmp_path / "v.gguf", pre, *trained)
    tokenizer, fragments = Tokenizer(Checkpoint(path)), FRAGMENTS
    if pre in ("gpt-4o", "minimax-m2", "kimi-k2", "tekken"):  # llama.cpp knows case only in ASCII
        fragments = [f for f in FRAGMENTS if f.isascii() or not any(map(str.isalpha, f))]
    if pre == "kimi-k2":  # and for this one it also cuts words at their marks
        fragments = [f.lower() for f in FRAGMENTS if f != "हिन्दी"]
    cases = texts(1500, fragments)

    assert [encode(tokenizer, text) for text in cases] == llama.tokens(path, cases)


@pytest.mark.parametrize("pre", sorted(PRE_TOKENIZERS.keys() - {"gpt-2", "olmo", "qwen35"}))
def test_each_pre_tokenizer_splits_as_its_published_patterns_do(pre, shared):
    notes = (shared / "gguf-facts.md").read_text()
    if not (found := re.search(f"`{pre}`[^\n]*:\n\n```\n(.*?)\n```", notes, re.S)):
        pytest.skip("gguf-facts.md does not list it")
    patterns = found[1].splitlines()
    published = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    )
    ours = PRE_TOKENIZERS[pre].splitter()

    for text in texts(
        1000,
        FRAGMENTS + [chr(code) for code in range(33, 0xD7FF, 331)] + list(map(chr, range(33, 127))),
    ):
        assert [at for _, at in ours.pre_tokenize_str(text)] == [
            at for _, at in published.pre_tokenize_str(text)
        ]


def test_qwen35_keeps_marks_with_their_letters_as_transformers_does(trained, tmp_path):
    tokens, merges = trained
    ours = Tokenizer(Checkpoint(write(tmp_path / "v.gguf", "qwen35", *trained)))
    ids = {token: index for index, token in enumerate(tokens)}
    theirs = transformers.Qwen3_5Tokenizer(ids, list(map(tuple, merges)))
    cases = texts(1500, [*FRAGMENTS, "\N{COMBINING ACUTE ACCENT}"])

    assert [encode(ours, text) for text in cases] == theirs(cases).input_ids


@pytest.mark.parametrize(("pre", "normalized"), [("qwen2", True), ("olmo", True), ("glm4", False)])
def test_some_vocabularies_compose_accents(pre, normalized, trained, tmp_path):
    tokenizer = Tokenizer(Checkpoint(write(tmp_path / "v.gguf", pre, *trained)))

    decomposed = encode(tokenizer, unicodedata.normalize("NFD", "Été"))

    assert (decomposed == encode(tokenizer, "Été")) == normalized


@pytest.mark.parametrize(("pre", "expected"), [("glm4", [4]), ("qwen2", [3, 2])])
def test_glm_takes_a_whole_word_that_merging_would_not_reach(pre, expected, tmp_path):
    path = write(tmp_path / "v.gguf", pre, ["a", "b", "c", "ab", "abc"], [("a", "b")])

    assert encode(Tokenizer(Checkpoint(path)), "abc") == expected


@pytest.mark.parametrize(
    ("architecture", "pre", "ends", "others"),
    [
        ("qwen3moe", "qwen2", "<|im_end|> <|endoftext|> <|file_sep|>", "<|im_start|>"),
        ("deepseek2", "kimi-k2", "[EOS] [EOT] <|im_end|>", "[BOS] <|user|>"),
        ("deepseek2", "glm4", "<|endoftext|> <|user|> <|observation|>", "<|assistant|>"),
        ("deepseek2", "deepseek-v3", "<\uff5cend▁of▁sentence\uff5c>", "<\uff5cUser\uff5c>"),
        ("qwen35moe", "qwen35", "<|im_end|> <|endoftext|>", "<|im_start|> <|vision_end|>"),
        ("glm-dsa", "gpt-2", "<|endoftext|> <|user|> <|observation|>", "<|assistant|>"),
        ("deepseek32", "deepseek-v3", "<\uff5cend▁of▁sentence\uff5c>", "<\uff5cUser\uff5c>"),
        ("gpt-oss", "gpt-4o", "<|return|> <|call|> <|endoftext|>", "<|end|> <|start|>"),
    ],
)
def test_a_familys_end_tokens_need_not_be_named(architecture, pre, ends, others, tmp_path):
    named = {"eot": 3} if architecture == "gpt-oss" else {}  # <|end|>, as some files have it
    controls = f"{others} {ends}".split()
    path = write(
        tmp_path / "v.gguf", pre, ["a", "b", "ab"], ["ab"], controls, architecture, **named
    )

    tokenizer = Tokenizer(Checkpoint(path))

    assert {tokenizer.decode([token]) for token in tokenizer.end_ids} == set(ends.split())


@pytest.fixture(scope="module")
def mixtral(tiny_model):
    tiny = tiny_model("mixtral")
    return Tokenizer(Checkpoint(tiny.gguf)), tiny.tokenizer


@given(parts=st.lists(st.sampled_from([*FRAGMENTS, "cat", "other", "<s>", "<0x41>"]), min_size=1))
def test_sentencepiece_matches_its_checkpoint_and_streams_whole_characters(parts, mixtral):
    (ours, theirs), text, stream = mixtral, "".join(parts), TextStream([])

    ids = ours.encode([Piece(text=text)], add_bos=True)

    assert ids == theirs.encode(text, split_special_tokens=True)
    assert ours.decode(ids, skip_control=True) == text
    assert "".join(stream.feed(ours.spelling(token)) for token in ids[1:]) == f" {text}"
    assert ours.encode([Piece(markup="<s>"), Piece(text=text)], add_bos=True).count(1) == 1


@pytest.mark.parametrize("text", ["<s> the cat</s> the", "<s>the cat</s>the"])  # newer and older
def test_mixtrals_templates_give_one_space_after_a_control_token(text, mixtral):
    ours, theirs = mixtral
    tokenizer = tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    tokenizer.normalizer, tokenizer.pre_tokenizer = None, pre_tokenizers.Metaspace(split=False)

    assert encode(ours, text) == tokenizer.encode(text, add_special_tokens=False).ids


def convert_with(tiny, folder, edit):
    checkpoint = shutil.copytree(tiny.folder, folder / "checkpoint")
    edit(checkpoint)
    convert(checkpoint, folder / "out.gguf", "Q8_0", "x")
    return Checkpoint(folder / "out.gguf")


def with_splitter(splitter):
    def edit(folder):
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.pre_tokenizer = splitter
        tokenizer.add_tokens(["<\uff5cUser\uff5c>"])
        tokenizer.save(str(folder / "tokenizer.json"))

    return edit


@pytest.mark.parametrize("pre", sorted(PRE_TOKENIZERS.keys() - {"olmo", "minimax-m2"}))
def test_convert_names_a_pre_tokenizer_by_what_it_does(pre, tiny, tmp_path):
    checkpoint = convert_with(tiny, tmp_path, with_splitter(PRE_TOKENIZERS[pre].splitter()))

    assert checkpoint.metadata["tokenizer.ggml.pre"] == pre
    assert "<\uff5cUser\uff5c>" in Tokenizer(checkpoint).control_ids  # though not marked special


@pytest.mark.parametrize("variant", ["granitemoe", "gemma4"])
def test_convert_refuses_a_pre_tokenizer_that_gguf_has_no_name_for(variant, tiny_model, tmp_path):
    tiny = tiny_model(variant)
    with pytest.raises(MoesplitError, match=r"tokenizer\.json describes a kind of tokenizer"):
        convert_with(tiny, tmp_path, with_splitter(pre_tokenizers.Whitespace()))


def test_convert_reads_kimis_ranks(tiny_model, tmp_path):
    tiny = tiny_model("kimi-k2")
    added = {
        i: {"content": t.content, "special": t.special}
        for i, t in tiny.tokenizer.added_tokens_decoder.items()
    }

    def edit(folder):
        (folder / "tokenizer.json").unlink()
        ranks = [(token_bytes(t), i) for t, i in tiny.tokenizer.vocab.items() if i not in added]
        (folder / "tiktoken.model").write_text(
            "".join(f"{base64.b64encode(t).decode()} {i}\n" for t, i in ranks)
        )
        (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))

    checkpoint, text = convert_with(tiny, tmp_path, edit), "<|role|>then the other wörld<think>"

    assert checkpoint.metadata["tokenizer.ggml.pre"] == "kimi-k2"
    assert encode(Tokenizer(checkpoint), text) == tiny.tokenizer.encode(text)


GEMMA_ROLES = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>"]


@pytest.fixture(scope="module")
def gemma(tiny_model, tmp_path_factory):
    """A converted file, and its checkpoint's tokenizer, whose merges join spaces and newlines."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    bpe.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, show_progress=False)
    # It is left to spell emoji in bytes, and has merges that lead to a control token.
    bpe.train_from_iterator([t.replace("🙂", "") for t in texts(4000)] + ["<eos>"] * 99, trainer)
    model = json.loads(bpe.to_str())["model"]
    in_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = dict.fromkeys([*GEMMA_ROLES, *GEMMA_MARKUP, *in_bytes, *model["vocab"], "</s>"])
    theirs = transformers.GemmaTokenizer(
        {piece: index for index, piece in enumerate(pieces)},
        list(map(tuple, model["merges"])),
        extra_special_tokens=[*GEMMA_ROLES[5:], *GEMMA_MARKUP],
    )
    theirs.add_tokens(["</s>"])
    assert ["\n", "\n"] in model["merges"] and "<eos>" in model["vocab"]
    tiny, folder = tiny_model("gemma4", vocab_size=1024), tmp_path_factory.mktemp("gemma")
    return convert_with(tiny, folder, theirs.save_pretrained), theirs


def test_gemma_cuts_text_as_its_checkpoint_does(gemma):
    ours, theirs = Tokenizer(gemma[0]), gemma[1]
    cases = texts(2000, [*FRAGMENTS, *GEMMA_ROLES, *GEMMA_MARKUP, "</s>", "<0x41>"])

    actual = [encode(ours, text) for text in cases]

    assert actual == theirs(cases, add_special_tokens=False).input_ids
    assert [ours.decode(ids) for ids in actual] == cases


def test_gemma_cuts_text_as_llama_cpp_does(gemma, llama):
    ours, cases = Tokenizer(gemma[0]), texts(2000, [*FRAGMENTS, *GEMMA_ROLES, *GEMMA_MARKUP])

    assert [encode(ours, text) for text in cases] == llama.tokens(gemma[0].path, cases)


def test_gemmas_markup_is_user_defined_in_the_file_but_text_never_gives_it(gemma):
    checkpoint, theirs = gemma
    ours, markup = Tokenizer(checkpoint), theirs.convert_tokens_to_ids(list(GEMMA_MARKUP))
    text = "".join([*GEMMA_ROLES, *GEMMA_MARKUP])

    ids = ours.encode([Piece(text=text)])

    types = checkpoint.metadata["tokenizer.ggml.token_type"]
    assert {types[token] for token in markup} == {gguf.TokenType.USER_DEFINED}
    assert not set(markup) & set(ids)
    assert ours.decode(ids, skip_control=True) == text


def test_text_never_gives_deepseeks_tag_marker_even_if_its_file_allows_that(tiny):
    checkpoint = Checkpoint(tiny.gguf)
    tokens = checkpoint.metadata["tokenizer.ggml.tokens"]
    tokens[user_defined := tokens.index("<think>")] = DSML

    ours = Tokenizer(checkpoint)

    assert user_defined not in ours.encode([Piece(text=DSML)])
    assert ours.encode([Piece(markup=DSML)]) == [user_defined]


def test_gemma_starts_and_ends_rightly_whatever_its_file_says(gemma):
    written, theirs = gemma
    checkpoint = Checkpoint(written.path)
    checkpoint.metadata["tokenizer.ggml.add_bos_token"] = False
    checkpoint.metadata["tokenizer.ggml.token_type"][theirs.eos_token_id] = 1
    for role in ("eos", "eot", "eom"):
        checkpoint.metadata.pop(f"tokenizer.ggml.{role}_token_id", None)

    ours = Tokenizer(checkpoint)

    assert written.metadata["tokenizer.ggml.add_bos_token"]
    assert ours.decode(ours.encode([Piece(text="the")], add_bos=True)) == "<bos>the"
    assert {ours.decode([t]) for t in ours.end_ids} == {"<eos>", "<turn|>", "<|tool_response>"}
    assert not ours.end_ids & set(ours.encode([Piece(text="<eos>")]))


def assert_slices_change_nothing(tokenizer, monkeypatch):
    pieces = [Piece(text=text) for text in texts(4000)]
    monkeypatch.setattr(slices, "SLICE_CHARACTERS", 1 << 30)
    whole = tokenizer.encode(pieces)

    monkeypatch.setattr(slices, "SLICE_CHARACTERS", 2)
    parts = list(tokenizer.encode_slices(pieces, add_bos=False))

    assert [token for part in parts for token in part] == whole
    return len(parts)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_text_that_is_encoded_in_slices_gives_the_same_ids(pre, trained, tmp_path, monkeypatch):
    tokenizer = Tokenizer(Checkpoint(write(tmp_path / "v.gguf", pre, *trained)))

    assert assert_slices_change_nothing(tokenizer, monkeypatch) > 20


@pytest.mark.parametrize("sentence", ["привет Мир ", "漢字日本。"])
@pytest.mark.parametrize("pre", ["qwen2", "deepseek-llm"])
def test_other_scripts_are_sliced_too(sentence, pre, trained, tmp_path):
    tokenizer = Tokenizer(Checkpoint(write(tmp_path / "v.gguf", pre, *trained)))

    assert len(list(tokenizer.encode_slices([Piece(text=sentence * 20_000)], False))) > 5


def test_sentencepiece_is_sliced_only_if_no_token_spans_words(tiny_model, tmp_path, monkeypatch):
    path = tiny_model("mixtral").gguf
    tokens = Checkpoint(path).metadata["tokenizer.ggml.tokens"]
    changed = [*tokens[:270], "t▁", *tokens[271:]]
    spanning = rewrite(path, tmp_path / "v.gguf", {"tokenizer.ggml.tokens": changed})

    sliced, unsliced = (
        assert_slices_change_nothing(Tokenizer(Checkpoint(each)), monkeypatch)
        for each in (path, spanning)
    )

    assert sliced > unsliced


def test_glm5_is_glm4(trained, tmp_path):
    old, new = (
        Tokenizer(Checkpoint(write(tmp_path / f"{pre}.gguf", pre, *trained, ["<|user|>"])))
        for pre in ("glm4", "glm5")
    )

    assert [encode(new, text) for text in texts(100)] == [encode(old, text) for text in texts(100)]
    assert new.control_ids["<|user|>"] in new.end_ids
