"""The habits of llama-server's and vLLM's clients."""

import json
import re
import subprocess
from types import SimpleNamespace

import gguf
import httpx
import pytest
from gguf.scripts.gguf_new_metadata import copy_with_new_metadata

from gateway.dialects.common import Options
from moesplit.net.address import Address
from moesplit.release import RELEASE
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from tests.support.fleets import NATIVE
from tests.support.gateway.rest import MESSAGES, post
from tests.support.gateway.scripted import info_for, scripted
from tests.support.models.llama import find_prefix
from tests.support.models.tiny import TEMPLATE
from tests.support.services import health, run, wait_until

GREEDY = {"prompt": "the cat", "temperature": 0, "max_tokens": 30, "ignore_eos": True}


def completion(server, **fields):
    reply = post(server.url, "/v1/completions", GREEDY | {"logprobs": 0} | fields)
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]


def get(url, path):
    return httpx.get(url + path, trust_env=False)


def test_a_seed_of_minus_one_is_a_new_one_each_time(server):
    assert len({completion(server, seed=-1, temperature=9)["text"] for _ in range(3)}) == 3


def test_stop_tokens_bad_words_and_the_least_length_work(server):
    [the] = server.client.tokenize(" the")
    [cat] = server.client.tokenize(" cat")
    likes = {"logit_bias": [[the, 100], [cat, 80]], "max_tokens": 4}

    assert completion(server, **likes)["text"] == " the" * 4
    assert completion(server, **likes, bad_words=["the"])["text"] == " cat" * 4
    assert completion(server, **likes, bad_words=["the the"])["text"] == " the cat" * 2
    stopped = completion(server, **likes, stop_token_ids=[the], min_tokens=2)
    assert (stopped["text"], stopped["finish_reason"]) == (" cat cat", "stop")
    assert completion(server, **likes, stop=" the", min_tokens=3)["text"] == " the" * 3
    assert (
        completion(server, logit_bias=likes["logit_bias"], max_tokens=None, n_predict=2)["text"]
        == " the the"
    )


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "a[0-9]{3}"}, "a[0-9]{3}"),
        ({"structured_outputs": {"regex": "b+c", "json": None}}, "b+c?"),
        ({"guided_choice": ["a.b|", "é ("]}, r"a\.b\||é \("),
        ({"structured_outputs": {"choice": ["yes"]}}, "yes"),
        ({"json_schema": {"const": 12}}, r"\s*12\s*"),
        ({"guided_json": '{"const": 13}'}, r"\s*13\s*"),
        ({"structured_outputs": {"json": {"const": 14}}}, r"\s*14\s*"),
        ({"guided_grammar": 'root ::= "hi"'}, "hi"),
    ],
)
def test_every_spelling_of_a_constraint_holds(fields, pattern, server):
    chat = post(server.url, "/v1/chat/completions", GREEDY | {"messages": MESSAGES} | fields).json()

    assert re.fullmatch(pattern, completion(server, **fields)["text"])
    assert re.fullmatch(pattern, chat["choices"][0]["message"]["content"])


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/responses", "/infill"])
@pytest.mark.parametrize("fields", [{"guided_choice": ["a"]}, {"guided_json": {}}, {"n_cmpl": 2}])
def test_a_route_refuses_what_only_others_take(route, fields, server):
    body = {"messages": MESSAGES, "input": "a", "input_prefix": "", "input_suffix": ""}

    reply = post(server.url, route, body | {"max_tokens": 2} | fields)

    assert reply.status_code == 400 and "is not supported" in reply.text


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"seed": 2**32 - 1}, {}),
        ({"seed": "-1"}, {}),
        ({"logit_bias": {"7": False}}, {"logit_bias": {"7": -100}}),
        ({"samplers": "edpmt", "top_k": 1}, {"top_k": 0}),
    ],
)
def test_llama_servers_rarer_spellings(given, meant):
    assert Options(**given) == Options(**meant)


@pytest.mark.parametrize(
    ("name", "harmless", "harmful"),
    [
        ("mirostat", 0, 2),
        ("typical_p", 1.0, 0.9),
        ("xtc_probability", 0.0, 0.5),
        ("samplers", ["penalties", "top_k", "temperature"], ["temperature", "top_k"]),
        ("lora", [], [{"id": 0, "scale": 1}]),
        ("use_beam_search", False, True),
        ("skip_special_tokens", True, False),
        ("truncate_prompt_tokens", None, 5),
        ("structured_outputs", {}, {"structural_tag": "x"}),
        ("min_tokens", 30, 31),
        ("suffix", "", "after"),
    ],
)
def test_a_field_is_refused_only_where_it_would_change_the_answer(name, harmless, harmful, server):
    refused = post(server.url, "/v1/completions", GREEDY | {name: harmful})

    assert completion(server, **{name: harmless}) == completion(server)
    assert refused.status_code == 400
    assert name in refused.json()["error"]["message"]


def test_timings_come_with_a_whole_reply_and_with_the_last_chunk(server):
    body = GREEDY | {"messages": MESSAGES, "cache_salt": "timings"}

    whole = post(server.url, "/v1/chat/completions", body).json()
    stream = post(server.url, "/completions", body | {"stream": True}).text

    timings = whole["timings"]
    assert (timings["cache_n"], timings["prompt_n"]) == (0, whole["usage"]["prompt_tokens"])
    assert timings["prompt_per_second"] == pytest.approx(
        1000 * timings["prompt_n"] / timings["prompt_ms"], rel=0.01
    )
    assert timings["predicted_per_second"] == pytest.approx(
        29_000 / timings["predicted_ms"], rel=0.02
    )
    assert json.loads(re.findall("data: ({.*)", stream)[-1])["timings"]["predicted_n"] == 30


def test_the_routes_about_the_server(server):
    props = get(server.url, "/props").json()
    prompt = post(server.url, "/apply-template", {"messages": MESSAGES[1:]}).json()["prompt"]

    assert get(server.url, "/version").json() == {"version": RELEASE}
    assert (
        props["default_generation_settings"]["n_ctx"] == server.client.model_info().context_tokens
    )
    assert props["default_generation_settings"]["params"]["repeat_penalty"] == 1
    assert props["chat_template"] == TEMPLATE
    assert prompt == "<|role|>user<|body|>the cat<|end_of_text|>\n<|role|>assistant<|body|>"
    assert get(server.url, "/models").json() == get(server.url, "/v1/models").json()


@pytest.fixture(scope="module")
def coder(tiny, lasting_services, tmp_path_factory):
    """The tiny model, whose two role markers and an ordinary token stand for those of infill."""
    path = tmp_path_factory.mktemp("coder") / "coder.gguf"
    ids = {"fim_pre": 1, "fim_suf": 2, "fim_mid": 7}
    keys = {f"tokenizer.ggml.{role}_token_id": token for role, token in ids.items()}
    with_keys(tiny.gguf, path, keys)
    service, _ = lasting_services.serve(path, *NATIVE, "--dry-base", 1.5)
    return SimpleNamespace(url=service.address, path=path)


def with_keys(source, target, keys):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, value in keys.items():
        writer.add_uint32(key, value)
    copy_with_new_metadata(reader, writer, {}, [])


def test_infill_and_suffix_give_the_answer_to_the_prompt_in_the_right_order(coder):
    def ids_of(text):
        return post(coder.url, "/tokenize", {"content": text}).json()["tokens"]

    expected = completion(coder, prompt=[1, *ids_of("the cat"), 2, *ids_of(" mat"), 7])["text"]
    body = GREEDY | {"input_prefix": "the", "prompt": " cat", "input_suffix": " mat"}

    whole = post(coder.url, "/infill", body).json()
    events = re.findall("data: (.*)", post(coder.url, "/infill", body | {"stream": True}).text)

    assert completion(coder, suffix=" mat")["text"] == whole["content"] == expected
    assert "".join(json.loads(event)["content"] for event in events) == expected
    assert (whole["stop_type"], whole["tokens_predicted"]) == ("limit", 30)


def test_an_editors_infill_ends_at_a_shallow_line_and_files_stay_text(services):
    info = info_for(TEMPLATE)
    info.infill.CopyFrom(pb.InfillTokens(prefix=1, suffix=2, middle=3, repository=4, file=5))
    with scripted(services, ["a\n", "  ", "  b\n\n", " ", " c"], info=info) as service:
        url = services.gateway(service.address).address
        body = {
            "input_prefix": "<|role|>",
            "input_suffix": "",
            "samplers": ["top_k", "top_p", "infill"],
        }
        body |= {"input_extra": [{"filename": "f", "text": "x"}], "t_max_predict_ms": 9000}

        reply = post(
            url,
            "/infill",
            body | {"n_indent": 4, "response_fields": ["content", "timings/cache_n"]},
        )

        assert reply.json() == {"content": "a\n    b\n\n", "timings/cache_n": 4}
        pieces = service.requests[-1].prompt
        assert [token for piece in pieces for token in piece.ids.ids] == [4, 5, 5, 1, 2, 3]
        assert not any(piece.markup for piece in pieces)
        service.script = ["a", 0.05, "b\nc"]
        assert post(url, "/infill", body | {"t_max_predict_ms": 10}).json()["content"] == "ab\n"
        assert "newer attention service" in post(url, "/infill", body | {"min_tokens": 1}).text


@pytest.mark.full
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/completions", {"repeat_penalty": 2.5}),
        ("/completions", {"repeat_penalty": 3, "repeat_last_n": 4}),
        ("/completions", {"dry_multiplier": 0.2, "dry_base": 1.5}),
        (
            "/completions",
            {
                "dry_multiplier": 2,
                "dry_base": 1.5,
                "dry_allowed_length": 1,
                "dry_penalty_last_n": 9,
                "dry_sequence_breakers": ["m"],
            },
        ),
        ("/infill", {"input_prefix": "the cat", "input_suffix": " mat", "prompt": ""}),
    ],
)
def test_greedy_answers_equal_llama_servers(route, fields, coder, llama_server):
    body = GREEDY | {"n_predict": 30, "ignore_eos": False}
    if "dry_base" in fields:  # llama.cpp adds a bias before the other penalties, and we after
        ids = post(coder.url, "/tokenize", {"content": " the cat sat on the mat"}).json()["tokens"]
        body["logit_bias"] = [[each, 14] for each in {*ids}]
    elif "repeat_penalty" in fields:  # llama-server fails on halves of characters
        texts = Checkpoint(coder.path).get_list("tokenizer.ggml.tokens", str)
        banned = [n for n, text in enumerate(texts) if not (text.isascii() and text.isalnum())]
        body |= {"logit_bias": [[n, False] for n in banned], "cache_prompt": False}

    ours = post(coder.url, route, body | fields).json()
    post(llama_server, route, body | fields)  # its first answer varies from start to start
    theirs = post(llama_server, route, body | fields).json()

    assert "content" in theirs, theirs
    assert ours.get("choices", [{"text": ours.get("content")}])[0]["text"] == theirs["content"]
    assert theirs["content"] != completion(coder, **body)["text"]


@pytest.fixture(scope="module")
def llama_server(coder, llama):
    with Address.parse(":0").listen() as probe:
        port = probe.getsockname()[1]
    command = [find_prefix() / "bin/llama-server", "-m", coder.path, "--port", str(port), "-t", "1"]
    with subprocess.Popen(
        [*command, "-ctk", "f32", "-ctv", "f32"], stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(lambda: health(f"http://127.0.0.1:{port}") == 200)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_model_picks_among_several_and_an_unknown_name_lists_them(services):
    def named(name, model_id):
        info = info_for(TEMPLATE)
        info.MergeFrom(pb.GetModelInfoResponse(name=name, model_id=model_id))
        return scripted(services, [f"{name} {model_id}"], info=info)

    with named("big", "1") as big, named("small", "2") as small, named("small", "3") as twin:
        url = services.gateway(f"{big.address},{small.address},{twin.address}").address

        def ask(model, route="/v1/chat/completions"):
            return post(url, route, {"model": model, "messages": MESSAGES})

        names = [model["id"] for model in get(url, "/v1/models").json()["data"]]
        assert names == ["big", "small@2", "small@3"]
        for name, text in zip(names, ["big 1", "small 2", "small 3"], strict=True):
            assert ask(name).json()["choices"][0]["message"]["content"] == text
            assert ask(name, "/v1/messages").json()["content"][0]["text"] == text
        for reply in ask("gpt"), ask(""), ask("gpt", "/apply-template"), get(url, "/props"):
            assert reply.status_code == 404
            assert "has big, small@2, small@3" in reply.text
        assert get(url, "/props?model=big").json()["model_alias"] == "big"
        assert run("chat", "hi", "--url", url, "--model", "big", input="").stdout == "big 1\n"

        big.server.stop(0)
        refused = wait_until(lambda: (reply := ask("big")).status_code == 503 and reply)
        assert refused.headers["retry-after"] == "5"
        twin.failure = {"code": 8, "message": "full"}
        assert ask("small@3").headers["retry-after"] == "2"
