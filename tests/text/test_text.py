import pytest
from hypothesis import given
from hypothesis import strategies as st

from attention_service.text.text_stream import TextStream
from attention_service.text.tokenizer import Tokenizer
from benchmarks.support.rewrite import rewrite
from moesplit.v1.inference_pb2 import Piece, TokenIds
from moesplit.weights.checkpoint import Checkpoint
from tests.support.models.tiny import CONTROLS

fragments = st.sampled_from([*CONTROLS, "<think>", "the", " cat", " ", "\n", "é", "12", "🙂", "<|"])


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Checkpoint(tiny.gguf))


@given(parts=st.lists(fragments | st.text(max_size=5)))
def test_markup_matches_transformers_and_decodes_to_itself(parts, tiny, tokenizer):
    text = "".join(parts)

    ids = tokenizer.encode([Piece(markup=text)])

    assert ids == tiny.tokenizer.encode(text)
    assert tokenizer.decode(ids) == text


@given(parts=st.lists(fragments))
def test_literal_text_never_gives_a_control_token_and_is_tokenised_as_one(parts, tiny, tokenizer):
    ids = tokenizer.encode([Piece(text=part) for part in parts])

    assert ids == tiny.tokenizer.encode("".join(parts), split_special_tokens=True)
    assert not set(ids) & {0, 1, 2}


def test_markup_and_text_side_by_side_are_tokenised_together(tiny, tokenizer):
    pieces = [Piece(markup="<|role|>t"), Piece(text="he"), Piece(ids=TokenIds(ids=[7]))]

    assert tokenizer.encode(pieces) == [*tiny.tokenizer.encode("<|role|>the"), 7]


def test_a_beginning_token_is_added_exactly_once(tiny, tmp_path):
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 1}
    tokenizer = Tokenizer(Checkpoint(rewrite(tiny.gguf, tmp_path / "bos.gguf", keys)))
    [the] = tokenizer.encode([Piece(text="the")])

    assert tokenizer.encode([Piece(text="the")], add_bos=True) == [1, the]
    assert tokenizer.encode([Piece(markup="<|role|>the")], add_bos=True) == [1, the]
    assert tokenizer.encode([Piece(ids=TokenIds(ids=[the]))], add_bos=True) == [the]


letters = st.text("abé🙂", min_size=1, max_size=3)


@given(
    st.text("abé🙂", max_size=20), letters, st.lists(st.integers(1, 5), min_size=80, max_size=80)
)
def test_a_stream_gives_the_text_before_its_stop_however_it_is_cut(text, stop, sizes):
    stream, data, emitted = TextStream([stop]), text.encode(), ""

    for size in sizes:
        emitted += stream.feed(data[:size], flush=len(data) <= size)
        data = data[size:]
        if stream.stopped or not data:
            break

    assert emitted == text.partition(stop)[0]
    assert stream.stopped == stop * (stop in text)


def test_a_stream_holds_back_only_what_could_start_a_stop():
    stream = TextStream(["END", "\n\n"])

    assert [stream.feed(part) for part in (b"a E", b"N", b"!\n", b"\nEND")] == ["a ", "", "EN!", ""]
