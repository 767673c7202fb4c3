"""Python clients of the two gRPC services. Their methods raise MoesplitError."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Self, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from moesplit import _kernels
from moesplit.arrays import Floats
from moesplit.errors import InvalidRequest, Unavailable
from moesplit.net import channels
from moesplit.net.address import Address
from moesplit.net.exchange_call import ExchangeCall, open_exchange
from moesplit.net.security import Security
from moesplit.v1 import experts_pb2, experts_pb2_grpc, inference_pb2_grpc
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire import exchange
from moesplit.wire.error_details import from_failure

Prompt: TypeAlias = str | Sequence[int] | Sequence[pb.Piece]


@contextmanager
def _building() -> Iterator[None]:
    """Protobuf and numpy refuse such things as a negative id, in exceptions of their own."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidRequest(str(error)) from None


def _pieces(prompt: Prompt) -> Sequence[pb.Piece]:
    if isinstance(prompt, str):
        return [pb.Piece(text=prompt)]
    if isinstance(prompt, bytes | bytearray):
        raise TypeError("a prompt cannot be bytes; decode it first")
    if all(isinstance(item, Integral) for item in prompt):
        return [pb.Piece(ids=pb.TokenIds(ids=cast("Sequence[int]", prompt)))]
    return cast("Sequence[pb.Piece]", prompt)


def _constraint(**kinds: Any) -> pb.Constraint | None:
    given = {name: value for name, value in kinds.items() if value is not None}
    if len(given) > 1:
        raise ValueError(f"give only one of {' and '.join(given)}")
    if not isinstance(given.get("json_schema", ""), str):
        given["json_schema"] = json.dumps(given["json_schema"])
    return pb.Constraint(**given) if given else None


class _Client:
    def __init__(
        self, address: str, *, timeout_s: float = 30.0, security: Security | None = None
    ) -> None:
        """`address` is HOST:PORT or unix:PATH. The timeout is for calls that do not stream."""
        self._address = Address.parse(address)
        self._timeout_s = timeout_s
        self._security = security or Security()
        self._channel = channels.channel(self._address, self._security)

    def is_serving(self) -> bool:
        """Whether the service can be reached and is ready for work."""
        return channels.is_serving(self._channel, self._timeout_s, self._security)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class InferenceClient(_Client):
    """A client of the attention service. A prompt is literal text, token ids, or pieces."""

    @property
    def _stub(self) -> inference_pb2_grpc.InferenceStub:
        return inference_pb2_grpc.InferenceStub(self._channel)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        top_logprobs: int | None = None,
        ignore_eos: bool = False,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        repetition_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        n: int | None = None,
        prompt_logprobs: int | None = None,
        cache_salt: str = "",
        json_schema: Mapping[str, Any] | str | None = None,
        json_object: bool = False,
        regex: str | None = None,
        grammar: str | None = None,
        timeout_s: float | None = None,
    ) -> Iterator[pb.GenerateResponse]:
        """Streams a completion. Closing the iterator, or dropping it, cancels the request."""
        with _building():
            request = pb.GenerateRequest(
                prompt=_pieces(prompt),
                sampling=pb.Sampling(
                    temperature=temperature,
                    top_k=top_k,
                    top_p=top_p,
                    min_p=min_p,
                    seed=seed,
                    presence_penalty=presence_penalty,
                    frequency_penalty=frequency_penalty,
                    repetition_penalty=repetition_penalty,
                    logit_bias=logit_bias,
                ),
                max_tokens=max_tokens,
                stop=[stop] if isinstance(stop, str) else stop,
                top_logprobs=top_logprobs,
                ignore_eos=ignore_eos,
                n=n,
                prompt_logprobs=prompt_logprobs,
                cache_salt=cache_salt,
                constraint=_constraint(
                    json_schema=json_schema,
                    json_object=json_object or None,
                    regex=regex,
                    grammar=grammar,
                ),
            )
        call = self._stub.Generate(request, timeout=timeout_s, metadata=self._security.metadata)
        try:
            with channels.translating(self._address):
                yield from call
        finally:
            call.cancel()

    def generate_many(
        self, requests: Sequence[pb.GenerateRequest], *, timeout_s: float | None = None
    ) -> Iterator[tuple[int, pb.GenerateResponse]]:
        """Runs requests together, and streams each response with the index of its request.

        The first failure is raised, and cancels the rest.
        """
        starts = [pb.GenerateManyRequest.Start(id=i, request=r) for i, r in enumerate(requests)]
        messages = iter([pb.GenerateManyRequest(start=starts)])
        call = self._stub.GenerateMany(
            messages, timeout=timeout_s, metadata=self._security.metadata
        )
        try:
            with channels.translating(self._address):
                for event in (event for message in call for event in message.events):
                    if event.HasField("failure"):
                        raise from_failure(event.failure)
                    yield event.id, event.response
        finally:
            call.cancel()

    def tokenize(self, prompt: Prompt, *, add_bos: bool = False) -> list[int]:
        with _building():
            request = pb.TokenizeRequest(pieces=_pieces(prompt), add_bos=add_bos)
        with channels.translating(self._address):
            return list(
                self._stub.Tokenize(
                    request, timeout=self._timeout_s, metadata=self._security.metadata
                ).ids
            )

    def detokenize(self, ids: Sequence[int], *, skip_control_tokens: bool = False) -> str:
        with _building():
            request = pb.DetokenizeRequest(ids=ids, skip_control_tokens=skip_control_tokens)
        with channels.translating(self._address):
            return self._stub.Detokenize(
                request, timeout=self._timeout_s, metadata=self._security.metadata
            ).text

    def model_info(self) -> pb.GetModelInfoResponse:
        with channels.translating(self._address):
            return self._stub.GetModelInfo(
                pb.GetModelInfoRequest(), timeout=self._timeout_s, metadata=self._security.metadata
            )

    def status(self, *, expert_load: bool = False) -> pb.GetStatusResponse:
        """What the attention service has done, and the expert nodes as it sees them."""
        with channels.translating(self._address):
            return self._stub.GetStatus(
                pb.GetStatusRequest(expert_load=expert_load),
                timeout=self._timeout_s,
                metadata=self._security.metadata,
            )


class ExpertClient(_Client):
    """A client of one expert node. Use it from one thread at a time."""

    _call: ExchangeCall | None = None

    def describe(self, with_prediction: bool = False) -> experts_pb2.DescribeResponse:
        """`with_prediction` also lists the layer of the model's prediction block, if it is held."""
        stub = experts_pb2_grpc.ExpertsStub(self._channel)
        with channels.translating(self._address):
            return stub.Describe(
                experts_pb2.DescribeRequest(with_prediction=with_prediction),
                timeout=self._timeout_s,
                metadata=self._security.metadata,
            )

    def exchange(
        self, layer: int, hidden: ArrayLike, expert_ids: ArrayLike, weights: ArrayLike
    ) -> Floats:
        """The weighted sum of the chosen experts' outputs.

        hidden and the result: [tokens, hidden_size]; expert_ids and weights: [tokens, top_k].
        """
        with _building():
            states = np.asarray(hidden, "<f4")
            scales = np.asarray(weights, "<f4")
            ids = np.asarray(expert_ids)
            if not np.array_equal(ids, ids := ids.astype("<i4")):
                raise ValueError("expert ids must be whole numbers that fit 32 bits")
        if not 0 <= layer < 1 << 32:
            raise InvalidRequest(f"there is no layer {layer}")
        if not (
            states.ndim == ids.ndim == 2 and len(states) == len(ids) and ids.shape == scales.shape
        ):
            raise InvalidRequest(
                f"the shapes {states.shape}, {ids.shape} and {scales.shape} are not "
                "[tokens, hidden_size], [tokens, top_k] and [tokens, top_k]"
            )
        tensors = ids.tobytes(), scales.tobytes(), states.tobytes()
        request = _kernels.encode_request(int(layer), ids.shape[1], *tensors)
        if self._call is None:
            self._call = open_exchange(
                self._channel, self._address, self.describe(), self._security
            )
        timer = threading.Timer(self._timeout_s, self._call.interrupt)
        timer.start()
        try:
            self._call.send(request)
            reply = self._call.receive()
        except BaseException as error:
            self._close_exchange()  # or the next exchange might get this one's reply
            if isinstance(error, OSError):
                raise Unavailable(f"lost {self._address}, or it timed out: {error}") from None
            raise
        finally:
            timer.cancel()
        sums = exchange.sums_of(reply, states.nbytes)
        return np.frombuffer(sums, np.float32).reshape(states.shape).copy()

    def close(self) -> None:
        self._close_exchange()
        super().close()

    def _close_exchange(self) -> None:
        if self._call is not None:
            self._call.close()
            self._call = None
