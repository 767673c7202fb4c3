"""Texts that take long to tokenise."""

import re
import threading
from queue import SimpleQueue

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from attention_service.api import text_budget
from attention_service.api.generate_many import GenerateManyCall
from attention_service.api.text_budget import TextBudget
from attention_service.text.tokenizer import Tokenizer
from moesplit import InvalidRequest, Overloaded
from moesplit.text import special_tokens
from moesplit.text.special_tokens import any_of, split_at
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from tests.support.engines import local_engine
from tests.support.generating import request_for


def test_a_large_message_holds_up_nobody_and_its_cancelled_prompts_are_dropped(tiny, monkeypatch):
    long_prompt = pb.GenerateRequest(prompt=[pb.Piece(text="the cat " * 60_000)])
    messages = SimpleQueue()
    gate = threading.Event()
    encoded = []
    slices = Tokenizer._slices

    def hindered(self, pieces, check):
        for ids in slices(self, pieces, check):
            if pieces[0].text:
                encoded.append(ids)
                assert gate.wait(30)
            yield ids

    with local_engine(tiny.gguf) as (engine, submit):
        call = GenerateManyCall(
            engine, submit(request_for([5], max_tokens=1)).settings, TextBudget()
        )
        monkeypatch.setattr(Tokenizer, "_slices", hindered)
        messages.put(
            pb.GenerateManyRequest(start=[{"id": i, "request": long_prompt} for i in range(60)])
        )
        messages.put(pb.GenerateManyRequest(cancel=range(60)))
        messages.put(
            pb.GenerateManyRequest(start=[{"id": 60, "request": request_for([5], max_tokens=1)}])
        )
        messages.put(None)
        threading.Thread(target=call.read, args=[iter(messages.get, None)], daemon=True).start()

        codes = {}
        for response in call.responses():
            for event in response.events:
                if event.failure.code or event.response.finish_reason:
                    codes[event.id] = event.failure.code
                if event.response.finish_reason:
                    gate.set()

        assert codes == {60: 0} | dict.fromkeys(range(60), 1)
        assert len(encoded) <= 1
        assert engine.requests == 0


def test_the_texts_in_hand_are_bounded_but_short_ones_always_pass():
    budget = TextBudget()

    with budget.holding(text_budget.MAX_BYTES), budget.holding(text_budget.MAX_BYTES):
        with pytest.raises(Overloaded, match="waiting to be tokenised"), budget.holding(1 << 20):
            pass
        with budget.holding(1000):
            pass

    with budget.holding(text_budget.MAX_BYTES):
        pass


def test_a_run_without_a_words_end_has_a_limit(tiny):
    with pytest.raises(InvalidRequest, match="4194304 characters without a word's end"):
        Tokenizer(Checkpoint(tiny.gguf)).encode([pb.Piece(text="1" * (5 << 20))])


SPELLINGS = st.lists(st.text("<|ab", min_size=1, max_size=4), max_size=8)


@given(SPELLINGS, st.text("<|ab ", max_size=60), st.booleans())
@example(["a"], "a" + " " * 20 + "b", True)
def test_searching_in_windows_finds_what_one_plain_search_does(spellings, text, only_last):
    plain = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
    ending = r"(?=\s*\Z)" if only_last else ""
    pattern = re.compile(any_of(spellings).pattern + ending)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(special_tokens, "_WINDOW", 5)
        parts = list(split_at(pattern, text))

    assert parts == re.split(f"({plain}){ending}", text)
