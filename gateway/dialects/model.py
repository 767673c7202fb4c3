"""The routes that generate nothing: the model's description, and its tokenizer."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, RootModel, model_validator
from typing_extensions import TypedDict

from gateway.conversation import Conversation, Json
from gateway.dialects.chat_input import Dialogue
from gateway.dialects.common import Body, Items, TokenId
from gateway.dialects.messages_input import CountRequest
from gateway.errors import UnknownModel
from gateway.offloading import compute, in_thread
from gateway.upstream.balancer import Balancer
from gateway.upstream.client import Session
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.request_limits import MAX_DETOKENIZE_IDS

_STARTED = int(time.time())


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    type: Literal["model"]  # these three are Anthropic's
    display_name: str
    created_at: str


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: Literal[False]
    models: list[Json]  # Codex's catalogue. With none, it uses its own settings for any model


class RawPrompt(Body):
    model: str = ""
    prompt: str
    add_special_tokens: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_llama_server(cls, body: Any) -> Any:
        if not (isinstance(body, dict) and "content" in body):
            return body
        return {
            "prompt": body["content"],
            "add_special_tokens": body.get("add_special") or False,
        } | body


class ChatPrompt(Dialogue):
    model: str = ""
    add_generation_prompt: bool = True


class TokenizeRequest(RootModel[RawPrompt | ChatPrompt]):
    pass


class Tokens(TypedDict):
    tokens: Sequence[int]
    count: int
    max_model_len: int


class DetokenizeRequest(Body):
    model: str = ""
    tokens: Annotated[Items[TokenId], Field(max_length=MAX_DETOKENIZE_IDS)]


class Detokenized(TypedDict):
    prompt: str


class TokenCount(TypedDict):
    input_tokens: int


class TokenizerInfo(TypedDict):
    eos_token: str | None
    bos_token: str | None
    chat_template: str | None
    vocab_size: int
    model_max_length: int


def _described(name: str, info: pb.GetModelInfoResponse) -> Model:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "moesplit",
        "max_model_len": info.context_tokens,
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
    }


async def models(balancer: Balancer) -> Models:
    await balancer.session()  # which fails if none answers
    await balancer.meet_all()
    infos = {name: upstreams[0].info for name, upstreams in balancer.by_model().items()}
    data = [_described(name, info) for name, info in infos.items() if info]
    return {"object": "list", "data": data, "has_more": False, "models": []}


async def model(balancer: Balancer, name: str) -> Model:
    known = {each["id"]: each for each in (await models(balancer))["data"]}
    if name not in known:
        raise UnknownModel(f"there is no model {name!r:.100}; this gateway has {', '.join(known)}")
    return known[name]


async def apply_template(balancer: Balancer, request: ChatPrompt) -> Detokenized:
    conversation = await compute(request.to_conversation)
    conversation = replace(conversation, opens_answer=request.add_generation_prompt)
    prompt = await in_thread((await balancer.session()).template.render, conversation)
    return {"prompt": "".join(piece.text or piece.markup or "[image]" for piece in prompt.pieces)}


async def _ids_of(session: Session, conversation: Conversation) -> Sequence[int]:
    return await session.tokenize(
        (await in_thread(session.template.render, conversation)).pieces, True
    )


async def tokenize(balancer: Balancer, request: TokenizeRequest) -> Tokens:
    async def attempt(session: Session) -> Tokens:
        body = request.root
        if isinstance(body, RawPrompt):
            ids = await session.tokenize([pb.Piece(markup=body.prompt)], body.add_special_tokens)
        else:
            conversation = await compute(body.to_conversation)
            conversation = replace(conversation, opens_answer=body.add_generation_prompt)
            ids = await _ids_of(session, conversation)
        return {"tokens": ids, "count": len(ids), "max_model_len": session.info.context_tokens}

    return await balancer.attempt(attempt)


async def detokenize(balancer: Balancer, request: DetokenizeRequest) -> Detokenized:
    return {"prompt": await balancer.attempt(lambda session: session.detokenize(request.tokens))}


async def count_tokens(balancer: Balancer, request: CountRequest) -> TokenCount:
    conversation = await compute(request.to_conversation)
    return {
        "input_tokens": len(await balancer.attempt(lambda session: _ids_of(session, conversation)))
    }


async def tokenizer_info(balancer: Balancer) -> TokenizerInfo:
    session = await balancer.session()
    return {
        "eos_token": session.info.eos_token or None,
        "bos_token": session.info.bos_token or None,
        "chat_template": session.template.source or None,
        "vocab_size": session.info.vocabulary_size,
        "model_max_length": session.info.context_tokens,
    }
