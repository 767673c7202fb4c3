"""The layers of a node without the model's file: each expert is fetched to a file of its own."""

import itertools
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from expert_service.source_client import SourceClient
from expert_service.store import ExpertStore
from moesplit import _kernels
from moesplit.arrays import Floats
from moesplit.errors import MoesplitError, Unavailable
from moesplit.host.cpu import Cpu, grid_of
from moesplit.host.disk_cache import HEADER_BYTES, VERSION, DiskCache, private_folder
from moesplit.net.address import Address
from moesplit.sizes import show_size
from moesplit.v1 import experts_pb2 as pb
from moesplit.v1.source_pb2 import GetManifestResponse
from moesplit.weights.expert_bytes import layer_key, length_of, matrix_bytes, vector_counts
from moesplit.wire.expert_sets import ExpertSet

log = logging.getLogger(__name__)

_MANIFEST = "manifest"
_FETCHERS = 4
_PATIENCE_S = 60.0  # for a source that restarts
_AWAITED_PATIENCE_S = 5.0  # while an exchange waits, which another node might compute
_PROGRESS_S = 5.0
_DISK_SHARE = 0.9


def claim_cache(
    root: Path, name: str, source: Address, limit_bytes: int | None
) -> tuple[DiskCache, FileLock]:
    """The folder that this name had, or an idle one of this source, or a new one. Keep the lock."""
    parent = private_folder(root / f"experts-v{VERSION}")
    labels = {"node": name.encode(), "source": str(source).encode()}
    known = [
        path.parent
        for label, text in labels.items()
        for path in parent.glob(f"*/{label}")
        if path.read_bytes() == text
    ]
    numbered = (parent / str(number) for number in itertools.count())
    for folder in itertools.chain(
        known, (each for each in numbered if not (each / "node").exists())
    ):
        lock = FileLock(private_folder(folder) / "lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        for label, text in labels.items():
            (folder / label).write_bytes(text)
        return DiskCache(folder, limit_bytes, _DISK_SHARE), lock
    raise AssertionError


def first_manifest(source: SourceClient, disk: DiskCache) -> GetManifestResponse:
    """The source's. While that is down, the last one that it gave, or else it is waited for."""
    for attempt in itertools.count():
        try:
            return source.manifest()
        except Unavailable as error:
            if (stored := disk.read(_MANIFEST)) is not None:
                log.warning("starting from the cache, since the source is down: %s", error)
                return GetManifestResponse.FromString(bytes(stored))
            if attempt % 40 == 0:
                log.warning("waiting for the source, which must be a gRPC port: %s", error)
        time.sleep(0.25)
    raise AssertionError


def _name_of(layer: pb.ExpertLayer, expert: int | None) -> str:
    return f"{layer_key(layer)}-{'biases' if expert is None else expert}"


def _chosen(manifest: GetManifestResponse, wanted: range | None) -> list[pb.ExpertLayer]:
    held = [layer.layer for layer in manifest.layers]
    if not held or held != sorted(set(held)):
        raise MoesplitError("the source's list of layers is damaged")
    chosen = [  # a prediction block goes with the layer before it
        layer
        for layer in manifest.layers
        if wanted is None or layer.layer - layer.predicts in wanted
    ]
    if all(layer.predicts for layer in chosen):
        raise MoesplitError(
            f"the source has experts in layers {held[0]}-{held[-1]}; change --layers"
        )
    for layer in chosen:
        if unknown := {layer.gate.type, layer.up.type, layer.down.type} - {
            *_kernels.tensor_types()
        }:
            raise MoesplitError(
                f"this release cannot compute {min(unknown)!r:.40}; upgrade the node"
            )
        if layer.activation not in pb.Activation.values()[1:]:
            raise MoesplitError(
                "this release cannot compute the model's activation; upgrade the node"
            )
    return chosen


class FetchedStore(ExpertStore):
    def __init__(
        self,
        source: SourceClient,
        manifest: GetManifestResponse,
        disk: DiskCache,
        cpu: Cpu,
        layers: range | None,
    ) -> None:
        self.source = source
        self.disk = disk
        self._manifest = manifest
        self._verified: set[str] = set()  # by this process
        self._share: set[str] = set()
        self._fetchers = ThreadPoolExecutor(_FETCHERS, "fetcher")
        self._awaited_fetchers = ThreadPoolExecutor(_FETCHERS, "awaited fetcher")
        self._reported = time.monotonic(), 0  # when, and the bytes fetched by then
        descriptions = _chosen(manifest, layers)
        # It cannot start without these while its source is down.
        disk.lasting = {_MANIFEST, *(_name_of(layer, None) for layer in descriptions)}
        caches = [self._native_layer(cpu, layer) for layer in descriptions]
        super().__init__(manifest.architecture, descriptions, caches, cpu)
        self._store(_MANIFEST, [manifest.SerializeToString()])

    def read(self, layer: pb.ExpertLayer, expert: int | None, span: range, hops: int) -> bytes:
        name = _name_of(layer, expert)
        stored = self.disk.read(name, length_of(layer, expert)) if name in self.disk else None
        if stored is None:
            return self.source.read(layer, expert, span, hops + 1).data
        return bytes(stored[span.start : span.stop])

    def expect(self, share: ExpertSet) -> None:
        self._share = {
            _name_of(self.descriptions[row], e) for row, e in np.argwhere(share).tolist()
        }

    def settle(self) -> None:
        names = set(self.disk.names())
        for name in names - self._share - self.disk.lasting:
            self.disk.remove(name)
        if lacking := len(self._share - names):
            log.warning("%d experts of its share are not on disk; see --cache-size", lacking)

    def serves_another_model(self) -> bool:
        """Whether the source does. Raises MoesplitError."""
        return self.source.manifest() != self._manifest

    def _native_layer(self, cpu: Cpu, layer: pb.ExpertLayer) -> _kernels.ExpertLayer:
        offsets = accumulate(matrix_bytes(layer), initial=HEADER_BYTES)
        vectors = np.split(self._vectors(layer), np.cumsum(vector_counts(layer))[:-1])
        gate, up, down = (
            (tensor.type, None, offset, 0, grid_of(tensor.type), bias, scales)
            for tensor, offset, bias, scales in zip(
                (layer.gate, layer.up, layer.down), offsets, vectors, vectors[3:], strict=False
            )
        )
        activation = pb.Activation.Name(layer.activation).removeprefix("ACTIVATION_")
        gating = _kernels.Gating(_kernels.Activation[activation], layer.gate_limit, layer.up_limit)
        shape = layer.expert_count, layer.hidden_size, layer.expert_width
        try:
            native = _kernels.ExpertLayer(cpu.native, *shape, gate, up, down, gating)
        except ValueError as error:
            raise MoesplitError(
                f"the source's layer {layer.layer} cannot be run: {error}"
            ) from None
        native.open_with(partial(self._open_all, layer))
        return native

    def _vectors(self, layer: pb.ExpertLayer) -> Floats:
        name = _name_of(layer, None)
        length = length_of(layer, None)
        data = self.disk.read(name, length) if length else memoryview(b"")
        if data is None:
            data = memoryview(b"".join(self.source.fetch(layer, None, _PATIENCE_S)))
            self._store(name, [data])
        return np.frombuffer(data, np.float32).copy()

    def _store(self, name: str, parts: Sequence[bytes | memoryview]) -> None:
        """For what is in memory anyway, and is needed only to start while the source is down."""
        try:
            os.close(self.disk.write(name, parts))
        except OSError as error:
            log.warning("cannot write to %s: %s", self.disk.folder, error.strerror)

    def _open_all(self, layer: pb.ExpertLayer, experts: list[int], is_awaited: bool) -> list[int]:
        """Native code asks for these descriptors, and closes them."""
        failures: list[Exception] = []

        def attempt(expert: int) -> int | None:
            try:
                return None if failures else self._open(layer, expert, is_awaited)
            except (MoesplitError, OSError) as error:
                failures.append(error)
                return None

        fetchers = self._awaited_fetchers if is_awaited else self._fetchers
        descriptors = [each for each in fetchers.map(attempt, experts) if each is not None]
        if not failures:
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        if isinstance(failures[0], OSError):
            raise MoesplitError(f"cannot write to {self.disk.folder}: {failures[0].strerror}")
        raise MoesplitError(f"cannot fetch from {self.source.address}: {failures[0]}")

    def _open(self, layer: pb.ExpertLayer, expert: int, is_awaited: bool) -> int:
        name = _name_of(layer, expert)
        is_sound = name in self.disk and (
            name in self._verified or self.disk.read(name, length_of(layer, expert)) is not None
        )
        descriptor = self.disk.open(name) if is_sound else None
        if descriptor is None:
            patience_s = _AWAITED_PATIENCE_S if is_awaited else _PATIENCE_S
            pieces = self.source.fetch(
                layer, expert, patience_s, None if is_awaited else self.is_busy
            )
            descriptor = self.disk.write(name, pieces)
            self._report_progress()
        self._verified.add(name)
        self.disk.touch(name)
        return descriptor

    def _report_progress(self) -> None:
        reported_at, reported_bytes = self._reported
        now = time.monotonic()
        if now < reported_at + _PROGRESS_S:
            return
        self._reported = now, self.source.fetched_bytes
        log.info(
            "fetching from %s at %s/s: %d of the %d experts of its share are here",
            self.source.address,
            show_size((self.source.fetched_bytes - reported_bytes) / (now - reported_at)),
            sum(name in self.disk for name in self._share),
            len(self._share),
        )
