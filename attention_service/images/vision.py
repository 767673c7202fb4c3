"""Checks a prompt's images, and gives each its place among the tokens."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from attention_service.images.encoding import EncoderThread, Image
from attention_service.models.image_grids import Scaling
from attention_service.scheduling.sequence_images import SequenceImage
from moesplit.arrays import Floats
from moesplit.errors import InvalidRequest
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.fingerprints import remember_contents
from moesplit.weights.projector import GEMMA, Projector
from moesplit.wire.request_limits import MAX_IMAGE_BYTES, MAX_IMAGES

_MOST_KNOWN = 4096


def missing_extra() -> str:
    if find_spec("torch") and find_spec("PIL"):
        return ""
    install = f"{sys.executable} -m pip install '.[images]'"
    return f"images need Pillow and torch; in moesplit's folder, run `{install}`"


def _load_encoder(
    projector: Projector, device: str, threads: int | None
) -> Callable[[NDArray[np.uint8]], Floats]:
    from attention_service.backends.vision.encoder import Encoder

    return Encoder(projector, device, threads)


@dataclass(frozen=True, slots=True)
class NoVision:
    problem: str

    def check(self, pieces: Sequence[pb.Piece], check_wanted: Callable[[], None]) -> list[Image]:
        if any(piece.HasField("image") for piece in pieces):
            raise InvalidRequest(f"this model takes text only, since {self.problem}")
        return []


class Vision:
    """For any thread."""

    problem = ""

    def __init__(
        self,
        projector: Projector,
        most_tokens: int | None,
        device: str,
        threads: int | None,
    ) -> None:
        self._opening, self._placeholder, self._closing = projector.marker_ids
        self.scaling = Scaling.of(projector, most_tokens)
        self.is_two_way = projector.kind == GEMMA
        load = partial(_load_encoder, projector, device, threads)
        self.encoder = EncoderThread(load, self.scaling.side)
        files = remember_contents(projector, projector.tensors)
        self._salt = b"".join(file.fingerprint() for file in files) + f"{self.scaling}".encode()
        self._grids: dict[int, tuple[int, int]] = {}  # of those that have been decoded before

    def check(self, pieces: Sequence[pb.Piece], check_wanted: Callable[[], None]) -> list[Image]:
        """Raises InvalidRequest, or turns an optional piece into text.

        `check_wanted` is called often, and may raise to stop the work.
        """
        files = [piece for piece in pieces if piece.HasField("image")]
        if len(files) > MAX_IMAGES:
            raise InvalidRequest(f"a prompt can have at most {MAX_IMAGES} images")
        images = []
        for number, piece in enumerate(files, 1):
            check_wanted()
            try:
                images.append(self._checked(piece.image))
            except InvalidRequest as error:
                if not piece.is_optional:
                    raise InvalidRequest(f"image {number} of {len(files)} {error}") from None
                piece.text = f"[An image is left out here, since it {error}.]"
        return images

    def ids_of(self, image: Image) -> list[int]:
        return [self._opening, *[self._placeholder] * (image.rows * image.columns), self._closing]

    def place(self, image: Image, opening_at: int) -> SequenceImage:
        start = opening_at + 1
        return SequenceImage(
            range(start, start + image.rows * image.columns),
            image.columns,
            self.is_two_way,
            image.key,
            self._placeholder,
            partial(self.encoder.encode, image),
        )

    def _checked(self, data: bytes) -> Image:
        from attention_service.images.decoding import size_of

        if len(data) > MAX_IMAGE_BYTES:
            raise InvalidRequest(f"has more than {MAX_IMAGE_BYTES >> 20} MiB")
        digest = hashlib.sha256(self._salt)
        digest.update(data)
        key = int.from_bytes(digest.digest()[:16])
        grid = self._grids.get(key) or self.scaling.grid(*size_of(data))
        if len(self._grids) >= _MOST_KNOWN:
            self._grids = {}
        self._grids[key] = grid
        return Image(data, key, *grid)
