"""Takes the images out of a conversation's text, or else refuses them or leaves a note."""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from urllib.parse import unquote

from gateway.conversation import IMAGE_EDGE, MEDIA_NOTE, Conversation, Message
from moesplit.errors import InvalidRequest
from moesplit.v1 import inference_pb2 as pb

_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_NOT_FETCHED = (
    "an image must be sent as data, such as data:image/png;base64,…, since URLs are never fetched"
)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


@dataclass(frozen=True, slots=True)
class ImageFile:
    data: bytes
    is_optional: bool  # a note replaces it if it cannot be read


def _decoded(text: str, is_optional: bool) -> ImageFile:
    letters = unquote(text).translate(_URL_SAFE)
    try:
        data = base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except ValueError:
        if not is_optional:
            raise InvalidRequest("an image's data is not valid base64") from None
        data = b""
    return ImageFile(data, is_optional)


def _refusal(info: pb.GetModelInfoResponse) -> InvalidRequest:
    if info.takes_images:
        return InvalidRequest("this model takes text and images, not audio or files")
    cause = f" Images are off, since {info.image_problem}" * bool(info.image_problem)
    return InvalidRequest(f"this model takes text only, not images, audio or files.{cause}")


def with_image_words(
    conversation: Conversation, info: pb.GetModelInfoResponse, word_for: Callable[[ImageFile], str]
) -> list[Message]:
    """Only the question is refused for its attachments, so that a conversation can go on."""
    question = conversation.question

    def changed(message: Message) -> Message:
        text, *rest = message.content.split(IMAGE_EDGE)
        is_question = message is question and message.has_media
        if is_question and (not info.takes_images or MEDIA_NOTE in "".join([text, *rest[1::2]])):
            raise _refusal(info)
        for url, after in zip(rest[::2], rest[1::2], strict=False):
            start = _DATA_URL.match(url)
            if start and info.takes_images:  # which needs no lines of its own
                word = word_for(_decoded(url[start.end() :], not is_question))
                text = text.removesuffix("\n") + word + after.removeprefix("\n")
            elif is_question:
                raise InvalidRequest(_NOT_FETCHED)
            else:
                text += MEDIA_NOTE + after
        return replace(message, content=text)

    return list(map(changed, conversation.messages))
