"""Every route, with the types of its body and its reply."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel
from starlette.responses import Response
from typing_extensions import TypedDict

from gateway.dialects import (
    chat,
    completions,
    infill,
    messages,
    model,
    props,
    responses,
    responses_history,
)
from gateway.dialects.chat_input import ChatRequest
from gateway.dialects.messages_input import CountRequest, MessagesRequest
from gateway.dialects.responses_input import ResponsesRequest
from gateway.metrics import REGISTRY
from gateway.rest import markdown, status
from gateway.upstream.balancer import Balancer
from moesplit.errors import Unavailable


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    summary: str
    handle: Callable[..., Awaitable[Any]]  # takes the balancer, and the body or the path's name
    reply: type | None
    body: type[BaseModel] | None = None
    streams: bool = False  # it gives a Reply
    takes_caller: bool = False
    deletes: bool = False
    takes_model: bool = False  # in its query

    @property
    def method(self) -> str:
        return "POST" if self.body else "DELETE" if self.deletes else "GET"


class Health(TypedDict):
    status: Literal["ok"]


async def _health(balancer: Balancer) -> Health:
    if problem := await balancer.problem():
        raise Unavailable(problem)
    return {"status": "ok"}


async def _metrics(balancer: Balancer) -> Response:
    return Response(generate_latest(REGISTRY), media_type=CONTENT_TYPE_PLAIN_0_0_4)


ROUTES = (
    Route(
        "/v1/chat/completions",
        "OpenAI's chat",
        chat.reply,
        chat.ChatCompletion,
        ChatRequest,
        True,
    ),
    Route(
        "/v1/completions",
        "OpenAI's raw completions",
        completions.reply,
        completions.Completion,
        completions.CompletionRequest,
        True,
    ),
    Route(
        "/v1/responses",
        "OpenAI's Responses",
        responses.reply,
        responses.Response,
        ResponsesRequest,
        True,
        takes_caller=True,
    ),
    Route(
        "/v1/responses/{name}",
        "A stored response",
        responses_history.retrieve,
        responses.Response,
        takes_caller=True,
    ),
    Route(
        "/v1/responses/{name}",
        "Forgets it",
        responses_history.delete,
        responses_history.Deleted,
        takes_caller=True,
        deletes=True,
    ),
    Route(
        "/v1/messages",
        "Anthropic's Messages",
        messages.reply,
        messages.AnthropicMessage,
        MessagesRequest,
        True,
    ),
    Route(
        "/v1/messages/count_tokens",
        "The length of such a prompt",
        model.count_tokens,
        model.TokenCount,
        CountRequest,
    ),
    Route("/v1/models", "The models", model.models, model.Models),
    Route("/v1/models/{name}", "One, by its name", model.model, model.Model),
    Route(
        "/tokenize",
        "The ids of a prompt, or of a chat",
        model.tokenize,
        model.Tokens,
        model.TokenizeRequest,
    ),
    Route(
        "/detokenize",
        "The text of ids",
        model.detokenize,
        model.Detokenized,
        model.DetokenizeRequest,
    ),
    Route(
        "/tokenizer_info",
        "Special tokens and the chat template",
        model.tokenizer_info,
        model.TokenizerInfo,
        takes_model=True,
    ),
    Route(
        "/infill",
        "llama-server's fill-in-the-middle",
        infill.reply,
        infill.Infilled,
        infill.InfillRequest,
        True,
    ),
    Route(
        "/apply-template",
        "A chat's prompt, as text",
        model.apply_template,
        model.Detokenized,
        model.ChatPrompt,
    ),
    Route(
        "/props",
        "The model's settings, as llama-server gives them",
        props.props,
        props.Props,
        takes_model=True,
    ),
    Route("/version", "The gateway's release", props.version, props.Version),
    Route(
        "/markdown",
        "For the status page: a text's structure",
        markdown.parse,
        markdown.Tree,
        markdown.Source,
    ),
    Route("/status", "The attention services and their nodes", status.status, status.Status),
    Route("/health", "Whether an attention service is ready", _health, Health),
    Route("/metrics", "For Prometheus", _metrics, None),
)
