"""Runs the encoder on a thread of its own, and keeps its latest results."""

import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from moesplit.arrays import Floats

_KEPT_BYTES = 256 << 20
_NICENESS = 5  # so that running streams keep most of the cores


@dataclass(frozen=True, slots=True)
class Image:
    """One that has been checked."""

    data: bytes
    key: int  # its content, and all else that decides its embeddings
    rows: int  # of tokens
    columns: int


def _give_way() -> None:
    if sys.platform == "linux":  # elsewhere it would slow the whole process
        os.nice(_NICENESS)


class EncoderThread:
    def __init__(
        self, load: Callable[[], Callable[[NDArray[np.uint8]], Floats]], token_side: int
    ) -> None:
        """The encoder is loaded for the first image, so text alone costs nothing."""
        self.encoded_images = 0
        self.seconds = 0.0
        self._load = cache(load)
        self._token_side = token_side
        self._kept: OrderedDict[int, Floats] = OrderedDict()  # the last used comes last
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "encoder", _give_way)
        # It starts now, or it would inherit the one core of the engine's thread.
        self._thread.submit(lambda: None)

    def encode(self, image: Image) -> Future[Floats]:
        kept = self._find(image)
        if kept is None:
            return self._thread.submit(self._encode, image)
        done: Future[Floats] = Future()
        done.set_result(kept)
        return done

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _find(self, image: Image) -> Floats | None:
        with self._lock:
            if image.key in self._kept:
                self._kept.move_to_end(image.key)
            return self._kept.get(image.key)

    def _encode(self, image: Image) -> Floats:
        from attention_service.images.decoding import pixels_of

        if (kept := self._find(image)) is not None:  # another request was ahead with it
            return kept
        encoder = self._load()
        started_at = time.monotonic()
        side = self._token_side
        embeddings = encoder(pixels_of(image.data, image.rows * side, image.columns * side))
        self.encoded_images += 1
        self.seconds += time.monotonic() - started_at
        with self._lock:
            self._kept[image.key] = embeddings
            while sum(each.nbytes for each in self._kept.values()) > _KEPT_BYTES:
                self._kept.popitem(last=False)
        return embeddings
