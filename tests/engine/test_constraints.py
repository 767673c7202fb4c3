"""A tiny model's tokens are random, so whatever order its output has comes from the constraint."""

import json
import re
from queue import SimpleQueue

import grpc
import jsonschema
import pytest

from moesplit import InvalidRequest, UnenforceableConstraint
from moesplit.v1 import inference_pb2 as pb
from moesplit.v1.inference_pb2_grpc import InferenceStub
from tests.support.generating import complete, request_for

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "héllo", None]}},
}


def texts(server, seeds=6, **options):
    answers = [complete(server.client, "the", seed=seed, **options) for seed in range(seeds)]
    assert {answer.finish_reason for answer in answers} == {pb.FINISH_REASON_END_TOKEN}
    assert len({answer.text for answer in answers}) > 1
    return [answer.text for answer in answers]


def test_output_follows_a_json_schema(server):
    for text in texts(server, json_schema=SCHEMA):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_output_is_a_json_object(server, tiny):
    closers = dict.fromkeys(tiny.tokenizer.convert_tokens_to_ids(['"', "}", "]"]), 4)

    for text in texts(server, json_object=True, logit_bias=closers):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": "[0-9]{3}-(cat|wörld|🙂){1,4}"}, "[0-9]{3}-(cat|wörld|🙂){1,4}"),
        ({"grammar": 'start: "(" WORD ("," WORD)~0..3 ")"\nWORD: /[a-c]{2}/'}, r"\(..(,..){0,3}\)"),
        ({"grammar": 'root ::= ("yes" | "no") " " [0-9]'}, "(yes|no) [0-9]"),
        ({"regex": r"<\|role\|>[a-z]"}, r"<\|role\|>[a-z]"),  # spelled out, as ordinary text
    ],
)
def test_output_follows_a_regex_or_a_grammar(options, pattern, server):
    assert all(re.fullmatch(pattern, text) for text in texts(server, **options))


def test_each_choice_follows_the_constraint_even_against_the_bias_and_through_drafts(server):
    answers = [""] * 3

    for response in server.client.generate("the", n=3, regex="(ab){30}[0-9]", logit_bias={0: 100}):
        answers[response.choice] += response.text

    assert all(re.fullmatch("(ab){30}[0-9]", answer) for answer in answers)


def test_a_grammar_whose_forced_text_has_no_end_still_gives_tokens(server):
    answer = complete(server.client, "the", grammar="start: /[ab]/ A A\nA: /x+/", max_tokens=5)

    assert re.fullmatch("[ab]x+", answer.text)


def test_refused_constraints_give_their_places_in_the_queue_back(server):
    for _ in range(9):
        with pytest.raises(InvalidRequest):
            next(server.client.generate("the", regex="(", n=128))

    assert json.loads(complete(server.client, "the", json_schema={"const": 1}).text) == 1


CHAIN = "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(15000)) + 'a15000: "x"'


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"x-guidance": {"lenient": True}, "not": {}}}, "not"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "no text can complete it"),
        ({"json_schema": '{"type": '}, "json_schema cannot be enforced: .*line 1"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "use anyOf"),
        ({"regex": "(a"}, "invalid regex"),
        ({"regex": r"(a)\1"}, "invalid regex"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"grammar": CHAIN}, "nested too deeply"),  # which would overflow the server's stack
        ({"regex": "a" * 9_000_000}, "at most 8 MiB"),
        ({"regex": "a", "json_object": True}, "only one of"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(options, reason, server):
    with pytest.raises(InvalidRequest, match=reason):
        next(server.client.generate("the", **options))


@pytest.mark.parametrize("shares_a_call", [False, True])
def test_a_refused_constraint_and_an_overflow_come_with_typed_details(shares_a_call, server):
    def failure(prompt, regex):
        request = request_for(prompt, constraint=pb.Constraint(regex=regex))
        with pytest.raises(InvalidRequest) as caught:
            if shares_a_call:
                list(server.client.generate_many([request]))
            list(server.client.generate(prompt, regex=regex))
        return caught.value

    overflow = failure([5] * 1500, "a")

    assert (overflow.prompt_tokens, overflow.context_tokens) == (1500, 1024)
    assert type(failure([5], "(a")) is UnenforceableConstraint
    assert type(failure([9999], "a")) is InvalidRequest


@pytest.mark.full
def test_a_grammar_that_is_slow_to_compile_delays_nobody_on_its_call(server):
    slow = request_for([5], constraint=pb.Constraint(regex="a?" * 130_000))
    outgoing, ends = SimpleQueue(), []
    for number, request in enumerate([slow, request_for([5], max_tokens=2)]):
        outgoing.put(pb.GenerateManyRequest(start=[{"id": number, "request": request}]))
    outgoing.put(None)

    with grpc.insecure_channel(server.grpc) as channel:
        for message in InferenceStub(channel).GenerateMany(iter(outgoing.get, None), timeout=60):
            ends += [e for e in message.events if e.failure.code or e.response.finish_reason]

    assert [event.id for event in ends] == [1, 0]
    assert "cannot be enforced" in ends[1].failure.message
