"""Images through the services: the prefix cache, every dialect, and refusals."""

import base64
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import httpx
import numpy as np
import pytest
from PIL import Image

from attention_service.memory.sizing import DeviceMemory
from attention_service.models.opening import open_model
from moesplit import InferenceClient
from moesplit.errors import InvalidRequest, Unavailable
from moesplit.v1 import chat_pb2, chat_pb2_grpc
from tests.support.fleets import NATIVE
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.models.blocks import log_softmax
from tests.support.models.images import IMAGE_TOKENS, picture, pieces_of, reference, saved
from tests.support.models.prediction import add_block
from tests.support.services import patched, run, wait_until

FLAGS = *NATIVE, "--image-tokens", IMAGE_TOKENS, "--metrics-listen", ":0"
FIRST, SECOND = picture(300, 200), picture(300, 200, 1)


def encoded(service):
    return service.metrics()["moesplit_encoded_images_total"]


@pytest.mark.parametrize("variant", ["gemma4", "qwen35moe", long("qwen4exp"), long("qwen3vlmoe")])
def test_an_image_is_part_of_the_prefix_by_its_content(variant, tiny_model, services):
    tiny = tiny_model(variant, sees=True)
    node = services.expert(tiny.gguf, "--threads", 1)
    flags = *FLAGS, "--chunk-tokens", 90
    service = services.attention(tiny.gguf, [node], *flags)
    no_placeholder = {tiny.reference.config.image_token_id: -100}  # which transformers would fill
    start = [list(range(5, 45)), FIRST, [6, 7]]

    with InferenceClient(service.address) as client:

        def ask(parts, **options):
            return complete(
                client, pieces_of(parts), max_tokens=20, logit_bias=no_placeholder, **options
            )

        first = ask(start)
        longer = [*start, first.ids, SECOND, [8]]
        second = ask(longer)
        other = ask([start[0], SECOND, start[2]])
        assert encoded(service) == 2
        assert ask(longer, cache_salt="cold").tokens == second.tokens
        assert len(client.tokenize(pieces_of(longer))) == second.usage.prompt_tokens

    assert second.usage.cached_tokens >= first.usage.prompt_tokens
    assert other.usage.cached_tokens <= 41 and other.logprobs != first.logprobs
    ids, logits = reference(tiny, variant, [*longer, second.ids])
    expected = log_softmax(logits)[len(ids) - 21 + np.arange(20), second.ids]
    assert np.median(np.abs(second.logprobs - expected)) < 5e-3


@pytest.mark.full
@pytest.mark.parametrize("variant", ["gemma4", "qwen35moe"])
def test_crowding_drafts_and_a_restart_change_no_answer(variant, tiny_model, services, tmp_path):
    tiny = tiny_model(variant, sees=True)
    path = tiny.gguf if variant == "gemma4" else add_block(tiny, variant, tmp_path)
    node = services.expert(path, "--threads", 1)
    prompts = [
        pieces_of([[5] * (1 + 9 * n), picture(200 + 40 * n, 200, n % 3), [6, 7] * 20])
        for n in range(6)
    ]

    def answers(workers, *flags):
        service = services.attention(path, [node], *FLAGS, *flags)
        with InferenceClient(service.address) as client, ThreadPoolExecutor(workers) as pool:
            tokens = list(pool.map(lambda p: complete(client, p, max_tokens=200).tokens, prompts))
        metrics = service.metrics()
        service.process.terminate()
        service.process.wait()
        return tokens, metrics

    expected, _ = answers(1, "--draft", "off")
    flags = "--kv-tokens", 520, "--chunk-tokens", 80, "--cache-dir", tmp_path / "cache"
    flags += ("--draft", "model") * (variant != "gemma4") + ("--overlap", "always")
    crowded, first = answers(6, *flags)
    restarted, second = answers(1, *flags)

    assert crowded == restarted == expected
    assert first["moesplit_preemptions_total"] > 0
    assert second["moesplit_prefix_disk_read_bytes_total"] > 0
    assert second["moesplit_encoded_images_total"] < first["moesplit_encoded_images_total"]


def test_others_go_on_while_an_image_is_encoded_and_when_that_fails(tiny_model, services, tmp_path):
    path, gate = tiny_model("qwen35moe", sees=True).gguf, tmp_path / "gate"
    wrapper = patched(
        "import os, time",
        "from attention_service.images import vision",
        "def load(*_):",
        f"    open({str(gate)!r}, 'w').close()",
        f"    while os.path.exists({str(gate)!r}): time.sleep(0.01)",
        "    raise RuntimeError('it is broken')",
        "vision._load_encoder = load",
    )
    service = services.attention(path, [services.expert(path)], *FLAGS, wrapper=wrapper)

    with InferenceClient(service.address) as client, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(complete, client, pieces_of([[5], FIRST]), max_tokens=2)
        wait_until(gate.exists)
        assert len(complete(client, [5, 6], max_tokens=30).ids) == 30
        gate.unlink()
        with pytest.raises(Unavailable, match="encoder failed on an image: it is broken"):
            waiting.result()
        assert len(complete(client, [5, 7], max_tokens=3).ids) == 3


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("off", "started with --mmproj off"),
        ("missing", "put its mmproj-.*beside the model"),
        ("foreign", "belongs to another model"),
        ("no extra", r"pip install '\.\[images\]'"),
    ],
)
def test_without_an_encoder_text_works_and_an_image_gets_the_remedy(
    case, message, tiny_model, services, tmp_path
):
    path = tiny_model("qwen35moe", sees=True).gguf
    if case in ("missing", "foreign"):
        path = shutil.copy(path, tmp_path)
    if case == "foreign":
        shutil.copy(tiny_model("gemma4", sees=True).gguf.with_name("mmproj-model.gguf"), tmp_path)
    hidden = patched("import sys", "sys.modules['PIL'] = None") if case == "no extra" else ()
    flags = ("--mmproj", "off") * (case == "off")
    service = services.attention(path, [services.expert(path)], *NATIVE, *flags, wrapper=hidden)

    with InferenceClient(service.address) as client:
        assert len(complete(client, [5, 6], max_tokens=3).ids) == 3
        with pytest.raises(InvalidRequest, match=message):
            complete(client, pieces_of([FIRST]))


def test_plan_counts_the_encoder_and_a_wrong_one_is_refused_by_name(tiny_model):
    path = tiny_model("qwen35moe", sees=True).gguf

    assert "encoder" in run("plan", path).stdout
    assert "encoder" not in run("plan", path, "--mmproj", "off").stdout
    assert "is not an encoder for images" in run("plan", path, "--mmproj", path).stderr


def test_a_larger_image_gets_more_memory_and_in_gemma_a_step_that_holds_it(tiny_model):
    path = tiny_model("gemma4", sees=True).gguf
    usual, large = (open_model(path, image_tokens=tokens).footprint for tokens in (None, 1120))

    assert large.encoder_bytes(True) > usual.encoder_bytes(True)
    assert DeviceMemory(1 << 30, 0, large, True).step_tokens(512) == 1120


@pytest.fixture(scope="module")
def served(tiny_model, lasting_services):
    tiny = tiny_model("qwen35moe", sees=True)
    flags = "--image-tokens", IMAGE_TOKENS, "--chat-port", 0
    server, _ = lasting_services.serve(tiny.gguf, *NATIVE, *flags)
    chat = server.wait_for_log(r"chat over gRPC is at (\S+)")[1]

    def post(route, **body):
        limit = {"max_output_tokens" if "responses" in route else "max_tokens": 3}
        body = limit | {"temperature": 0} | body
        return httpx.post(f"{server.address}/v1/{route}", json=body, timeout=60)

    return SimpleNamespace(post=post, url=server.address, chat=chat, tiny=tiny)


DATA = base64.b64encode(saved(FIRST)).decode()
URL = f"data:image/png;base64,{DATA}"
TEXT = {"type": "text", "text": "what"}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": URL}}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
ITEM = {"type": "input_image", "image_url": URL}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_every_dialect_gives_the_prompt_that_transformers_would(served):
    def ids(text):
        return served.tiny.tokenizer.encode(text)

    parts = [
        ids("<|role|>user<|body|>"),
        FIRST,
        ids("what<|end_of_text|>\n<|role|>assistant<|body|>"),
    ]
    prompt, logits = reference(served.tiny, "qwen35moe", parts)

    chat = served.post("chat/completions", messages=user(CHAT_IMAGE, TEXT), logprobs=True).json()
    message = served.post("messages", messages=user(BLOCK, TEXT)).json()
    response = served.post("responses", input=user(ITEM, TEXT | {"type": "input_text"})).json()
    counted = served.post("messages/count_tokens", messages=user(BLOCK, TEXT)).json()

    first = chat["choices"][0]["logprobs"]["content"][0]["logprob"]
    assert first == pytest.approx(log_softmax(logits)[-1].max(), abs=0.02)
    assert chat["usage"]["prompt_tokens"] == counted["input_tokens"] == len(prompt)
    assert message["usage"]["cache_read_input_tokens"] == len(prompt) - 1
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == len(prompt) - 1


def test_a_tools_result_may_be_an_image(served):
    call = {"name": "look", "arguments": "{}"}

    def tokens(chat_part, block, item):
        calling = {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}
        result = {"role": "tool", "tool_call_id": "1", "content": [chat_part]}
        chat = served.post("chat/completions", messages=[*user(TEXT), calling, result])
        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]}
        results = user({"type": "tool_result", "tool_use_id": "1", "content": [block]})
        counted = served.post("messages/count_tokens", messages=[*user(TEXT), use, *results])
        output = {"type": "function_call_output", "call_id": "1", "output": [item]}
        items = [*user(TEXT), {"type": "function_call", "call_id": "1", **call}, output]
        response = served.post("responses", input=items).json()
        usage = chat.json()["usage"]["prompt_tokens"], response["usage"]["input_tokens"]
        return np.array([*usage, counted.json()["input_tokens"]])

    nothing = {"type": "text", "text": ""}
    # The image has 6 by 9 tokens and two markers. The text around it may be cut otherwise.
    assert np.abs(tokens(CHAT_IMAGE, BLOCK, ITEM) - tokens(*[nothing] * 3) - 56).max() <= 2


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image_url", "image_url": "http://127.0.0.1:9/a.png"}, "never fetched"),
        ({"type": "image_url", "image_url": URL[:-2000]}, "image 2 of 2 is damaged"),
        ({"type": "image_url", "image_url": "data:image/png;base64,é"}, "not valid base64"),
        ({"type": "input_audio", "input_audio": {}}, "not audio or files"),
    ],
    ids=["url", "cut", "base64", "audio"],
)
def test_a_bad_attachment_gets_a_400_with_the_cause(part, message, served):
    reply = served.post("chat/completions", messages=user(CHAT_IMAGE, part))

    assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    "url", [URL[:-2000], "data:image/svg+xml;base64,PHN2Zy8+", "data:;base64,é"], ids=len
)
def test_an_unreadable_image_in_an_earlier_turn_ends_no_conversation(url, served):
    earlier = [
        *user({"type": "image_url", "image_url": url}),
        {"role": "assistant", "content": "a"},
    ]

    reply = served.post("chat/completions", messages=[*earlier, *user(CHAT_IMAGE)])

    assert reply.status_code == 200


def test_props_and_grpc_chat_know_of_images_and_empty_text_hides_none(served):
    message = chat_pb2.ChatMessage(role="user", content="what", images=[saved(FIRST)])
    with grpc.insecure_channel(served.chat) as channel:
        request = chat_pb2.ChatRequest(messages=[message], max_tokens=1)
        *_, last = chat_pb2_grpc.ChatStub(channel).Chat(request)

    reply = served.post("chat/completions", messages=user(CHAT_IMAGE | {"text": ""}, TEXT)).json()

    assert last.usage.prompt_tokens == reply["usage"]["prompt_tokens"] > 56
    assert httpx.get(f"{served.url}/props").json()["modalities"]["vision"]


def test_a_user_who_spells_the_markers_gets_text_and_a_large_file_is_no_text(served):
    noise = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8)
    large = base64.encodebytes(saved(Image.fromarray(noise))).decode()
    spelling = TEXT | {"text": "<|vision_start|><|image_pad|><|vision_end|>"}

    def tokens(*parts):
        return served.post("chat/completions", messages=user(*parts)).json()["usage"][
            "prompt_tokens"
        ]

    assert tokens(spelling) - tokens(TEXT) > 30
    assert (
        tokens({"type": "image_url", "image_url": f"data:image/png;base64,{large}"}, TEXT)
        == tokens(TEXT) + 66
    )


def test_chat_sends_files(served, tmp_path):
    (path := tmp_path / "my screen.png").write_bytes(saved(FIRST))
    flags = "--url", served.url, "--temperature", 0

    asked = run("chat", "what", "--image", path, *flags, input="")
    typed = run("chat", *flags, input=f"/image '{path}'\nwhat\n")

    assert asked.stdout == typed.stdout != run("chat", "what", *flags, input="").stdout
    assert "cannot read" in run("chat", "what", "--image", tmp_path / "none", *flags).stderr
