"""One request: its checks, and what its choices have in common."""

from dataclasses import dataclass

from attention_service.engine.outbox import Outbox
from attention_service.engine.record import Record
from attention_service.images.pieces import image_starts, with_image_ids
from attention_service.images.vision import NoVision, Vision
from attention_service.sampling.bad_words import BadWords
from attention_service.sampling.constraints import Grammar, Grammars
from attention_service.sampling.settings import Sampling
from attention_service.scheduling.sequence_images import SequenceImage
from attention_service.scheduling.snapshots import message_starts
from attention_service.text.prompts import encode_prompt
from attention_service.text.tokenizer import Tokenizer
from moesplit.errors import Cancelled, InvalidRequest
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.request_limits import (
    MAX_CHOICES,
    MAX_LISTED,
    MAX_TOP_LOGPROBS,
    check_stops,
    check_texts,
)

CANCELLED = "the request was cancelled"
MAX_SALT_CHARACTERS = 1024


@dataclass(frozen=True, slots=True)
class GenerationSettings:
    """What holds for every request to this server."""

    tokenizer: Tokenizer
    context_tokens: int
    sampling: Sampling
    grammars: Grammars
    draft_tokens: int
    # The tokens before which a recurrent state is worth keeping.
    boundaries: frozenset[int] = frozenset()
    max_output_tokens: int | None = None
    vision: Vision | NoVision = NoVision("it has no encoder")  # noqa: RUF009, as it is frozen
    step_tokens: int = 0


def _check_options(request: pb.GenerateRequest) -> None:
    if request.HasField("max_tokens") and request.max_tokens == 0:
        raise InvalidRequest("max_tokens must be at least 1")
    if request.HasField("n") and not 1 <= request.n <= MAX_CHOICES:
        raise InvalidRequest(f"n must be from 1 to {MAX_CHOICES}, not {request.n}")
    for name in ("top_logprobs", "prompt_logprobs"):
        count = getattr(request, name)
        if count > MAX_TOP_LOGPROBS:
            raise InvalidRequest(f"{name} can be at most {MAX_TOP_LOGPROBS}, not {count}")
    check_stops(request.stop)
    check_texts("bad_words", request.bad_words)
    if len(request.stop_token_ids) > MAX_LISTED:
        raise InvalidRequest(f"stop_token_ids takes at most {MAX_LISTED} ids")
    if request.min_tokens > (request.max_tokens or request.min_tokens):
        raise InvalidRequest("min_tokens cannot be more than max_tokens")
    if len(request.cache_salt) > MAX_SALT_CHARACTERS:
        raise InvalidRequest(f"cache_salt can have at most {MAX_SALT_CHARACTERS} characters")


class Generation:
    def __init__(
        self,
        request: pb.GenerateRequest,
        settings: GenerationSettings,
        outbox: Outbox,
        request_id: int = 0,
    ) -> None:
        """It is quick, and leaves the rest to `prepare`. Raises InvalidRequest."""
        _check_options(request)
        self.request = request
        self.settings = settings
        self.outbox = outbox
        self.id = request_id
        self.choices = request.n or 1
        self.is_cancelled = False
        self.sampling = settings.sampling
        self.prompt: list[int] = []
        self.images: list[SequenceImage] = []
        self.message_starts: list[int] = []
        self.grammar: Grammar | None = None
        self.bad_words: BadWords | None = None
        self.record = Record()

    @property
    def needs_compiling(self) -> bool:
        wanted = self.request.constraint
        return bool(wanted.json_object or wanted.WhichOneof("kind") not in (None, "json_object"))

    def prepare(self) -> None:
        """What can take seconds. Raises MoesplitError, which soon after a cancel is Cancelled."""
        settings = self.settings
        self._check_wanted()
        self.sampling = settings.sampling.overridden_by(self.request.sampling)
        settings.tokenizer.check_ids(list(self.sampling.logit_bias))
        settings.tokenizer.check_ids(self.request.stop_token_ids)
        if self.request.bad_words:
            self.bad_words = BadWords(self.request.bad_words, self._encode)
        self._encode_prompt()
        if self.needs_compiling:
            self.grammar = settings.grammars.compiled(self.request.constraint)

    def _encode_prompt(self) -> None:
        settings = self.settings
        tokenizer = settings.tokenizer
        check = self._check_wanted
        pieces = self.request.prompt
        images = settings.vision.check(pieces, check)
        spelled = with_image_ids(pieces, images, settings.vision)
        self.prompt = encode_prompt(spelled, tokenizer, settings.context_tokens, check)
        if images and isinstance(settings.vision, Vision):
            starts = image_starts(pieces, spelled, tokenizer, len(self.prompt))
            self.images = list(map(settings.vision.place, images, starts))
            self._check_images()
        if settings.boundaries:
            marks = settings.boundaries - {image.placeholder for image in self.images}
            self.message_starts = message_starts(self.prompt, marks)

    def _check_images(self) -> None:
        if self.request.HasField("prompt_logprobs"):
            raise InvalidRequest("a prompt with images cannot have prompt_logprobs")
        whole = max(len(image.positions) * image.is_two_way for image in self.images)
        if whole > self.settings.step_tokens:
            raise InvalidRequest(
                f"an image of {whole} tokens must fit into one step; "
                "the server needs a higher --chunk-tokens, or a lower --image-tokens"
            )

    def _encode(self, text: str) -> list[int]:
        self._check_wanted()
        return self.settings.tokenizer.encode([pb.Piece(markup=text)])

    def _check_wanted(self) -> None:
        if self.is_cancelled:
            raise Cancelled(CANCELLED)

    def accepted(self) -> pb.GenerateResponse:
        return pb.GenerateResponse(usage=pb.Usage(prompt_tokens=len(self.prompt)))
