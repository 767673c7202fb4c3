"""A sequence's images, which are encoded only when a step is about to need them."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from moesplit.arrays import Floats


@dataclass(eq=False, slots=True)
class SequenceImage:
    positions: range
    columns: int
    is_two_way: bool
    key: int  # its content
    placeholder: int  # the token that the model is shown
    encode: Callable[[], Future[Floats]]
    encoding: Future[Floats] | None = None

    @property
    def stand_in(self) -> int:
        """For each of its tokens. No real one is negative, so prefixes match by its content."""
        return -1 - self.key

    @property
    def embeddings(self) -> Floats:
        assert self.encoding
        return self.encoding.result()

    def release(self) -> None:
        if self.encoding:
            self.encoding.cancel()
            self.encoding = None


def ready_until(images: list[SequenceImage], computed: int, wanted: int) -> int:
    """How far towards `wanted` the tokens have their embeddings. It asks for the next ones.

    Raises what the encoder did.
    """
    for image in images:
        if image.positions.stop <= computed:
            image.release()
        elif image.positions.start < wanted:
            image.encoding = image.encoding or image.encode()
            if not image.encoding.done():
                return max(computed, image.positions.start)
            image.encoding.result()
    return wanted


def chunk_end(images: list[SequenceImage], start: int, end: int, furthest: int) -> int:
    """`end`, or an edge of the image that it lies in, if a step must finish that."""
    for image in images:
        first, stop = image.positions.start, image.positions.stop
        if image.is_two_way and first < end < stop and start < end:
            return stop if stop <= furthest else max(start, first)
    return end
