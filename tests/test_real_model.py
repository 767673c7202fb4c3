"""Granite itself: downloaded, converted, served, and compared with transformers."""

import openai
import pytest
from transformers import AutoTokenizer

from benchmarks.accuracy import GRANITE, PROSE, mean_kl, our_logits, reference_logits
from moesplit import InferenceClient
from moesplit.sources import resolve_model
from moesplit.v1.inference_pb2 import Piece
from tests.support.generating import complete
from tests.support.services import Services

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(3600)]  # the first run downloads


@pytest.fixture(scope="module")
def granite():
    path = resolve_model(GRANITE)
    with Services() as services:
        serve, address = services.serve(path, "--device", "cpu")
        with InferenceClient(address) as client:
            yield serve.address, client


def test_logits_are_close_to_those_of_fp32_transformers():
    ids, reference = reference_logits(GRANITE, PROSE[:1200])

    logits = our_logits(resolve_model(GRANITE), ids)

    assert mean_kl(reference, logits) < 0.006  # Q8_0 itself costs about half of that
    assert (logits.argmax(1) == reference.argmax(1)).mean() > 0.9


def test_the_tokenizer_matches_transformers(granite):
    text = f"{PROSE}<|start_of_role|>  x =  1234;\r\n\tnaïve 日本語 🙂"

    assert granite[1].tokenize([Piece(markup=text)]) == AutoTokenizer.from_pretrained(
        GRANITE
    ).encode(text)


def test_it_chats(granite):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]

    with openai.OpenAI(base_url=f"{granite[0]}/v1", api_key="none") as api:
        [choice] = api.chat.completions.create(model="", messages=messages, temperature=0).choices

    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


def test_a_request_gets_the_same_bits_beside_others(granite):
    client = granite[1]
    alone = complete(client, PROSE[:2500], max_tokens=12)

    other = client.generate("Once upon a time", ignore_eos=True)
    next(other)
    crowded = complete(client, PROSE[:2500], max_tokens=12)
    other.close()

    assert crowded.tokens == alone.tokens
