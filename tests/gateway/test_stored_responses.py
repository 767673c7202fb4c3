"""Responses that are kept, and reasoning that is carried by the client instead."""

import openai
import pytest

from gateway.response_store import ResponseStore, StoredItem, StoredResponse
from tests.support.gateway.rest import connect


@pytest.fixture
def api(agent_model):
    agent_model.say("Thought</think>Said")
    return agent_model.openai.responses


def test_every_way_of_giving_the_history_gives_one_prompt(api, agent_model):
    ask = {"role": "user", "content": "First"}
    more = {"role": "user", "content": "Second"}
    first = api.create(
        model="", input=[ask], instructions="Old", include=["reasoning.encrypted_content"]
    )
    thought, said = first.output
    hidden = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    prompts = set()

    for request in (
        {"input": [ask, thought.to_dict(), said.to_dict(), more]},
        {"input": [ask, hidden, said.to_dict(), more]},
        {"input": [ask, {"type": "item_reference", "id": thought.id}, {"id": said.id}, more]},
        {"input": "Second", "previous_response_id": first.id},
    ):
        api.create(model="", **request)
        prompts.add(agent_model.prompt)

    [prompt] = prompts
    assert "ThoughtSaid" in prompt and "Old" not in prompt


def test_a_response_is_read_back_until_it_is_deleted_and_its_successor_lives_on(api, agent_model):
    *_, last = api.create(model="", input="First", metadata={"a": "b"}, stream=True)
    first = last.response
    second = api.create(model="", input="Second", previous_response_id=first.id)

    assert api.retrieve(first.id).to_dict() == first.to_dict()
    type(first).model_validate(first.to_dict())
    api.delete(first.id)

    with pytest.raises(openai.NotFoundError):
        api.retrieve(first.id)
    api.create(model="", input="Third", previous_response_id=second.id)
    assert "First" in agent_model.prompt


def test_neither_another_key_nor_store_false_finds_a_response(api, agent_model):
    others = connect(agent_model.url, "other").responses
    for asking, made in (
        (others, api.create(model="", input="a")),
        (api, api.create(model="", input="a", store=False)),
    ):
        with pytest.raises(openai.NotFoundError):
            asking.delete(made.id)
        with pytest.raises(openai.NotFoundError, match=made.output[0].id):
            asking.create(model="", input=[{"type": "item_reference", "id": made.output[0].id}])
        with pytest.raises(openai.BadRequestError) as caught:
            asking.create(model="", input="b", previous_response_id=made.id)
        assert caught.value.code == "previous_response_not_found"


def test_references_cannot_multiply_a_request_beyond_the_limit(api):
    api.create(model="", input=[{"id": "big", "role": "user", "content": "a" * 100_000}])

    with pytest.raises(openai.BadRequestError, match="32 MiB"):
        api.create(model="", input=[{"type": "item_reference", "id": "big"}] * 400)


def stored(name, *history):
    output = StoredItem(f"out-{name}", bytes(10_000))
    return StoredResponse(StoredItem(name, b""), StoredItem("", b""), (output,), history)


def test_the_store_keeps_its_bound_at_the_cost_of_whoever_has_the_most():
    store = ResponseStore(100_000)
    store.add(b"modest", stored("only"))

    for index in range(50):
        store.add(b"greedy", stored(str(index)))
        assert store.response(b"greedy", "0")
        assert store.size_bytes <= 100_000

    assert store.response(b"modest", "only") and store.item(b"greedy", "out-49")
    assert not (store.response(b"greedy", "1") or store.item(b"greedy", "out-1"))


def test_the_turns_of_a_conversation_share_their_items():
    store = ResponseStore()
    for index in range(10):
        store.add(b"", stored(str(index), StoredItem("", bytes(1_000_000))))
    assert store.size_bytes < 1_200_000

    for index in range(10):
        store.remove(b"", str(index))
    assert store.size_bytes == 0
