"""The file that keeps timed tile sizes from one start to the next."""

import hashlib
import json
import logging
import tempfile
from dataclasses import asdict
from pathlib import Path

from attention_service.backends.torch.tiles import Tiles
from moesplit.conversion.cache import cache_folder

log = logging.getLogger(__name__)

_VERSION = 1


class TileCache:
    """`identity` is what the timings depend on: the GPU, and the versions of the software."""

    def __init__(self, identity: dict[str, str]) -> None:
        self._header = {"version": _VERSION, "identity": identity}
        digest = hashlib.sha256(json.dumps(self._header, sort_keys=True).encode()).hexdigest()
        self.path = cache_folder() / "tiles" / f"{digest[:16]}.json"

    def read(self) -> dict[str, Tiles]:
        try:
            content = json.loads(self.path.read_bytes())
            if {key: content[key] for key in self._header} != self._header:
                raise ValueError("it is of another version, or for another GPU")
            return {case: Tiles(**sizes) for case, sizes in content["tiles"].items()}
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            log.warning("ignoring the tile sizes in %s: %r", self.path, error)
            return {}

    def write(self, tiles: dict[str, Tiles]) -> None:
        """Replaces the file in one step, so that a reader sees all of it or the old one."""
        content = {**self._header, "tiles": {case: asdict(tiles[case]) for case in sorted(tiles)}}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
                draft = Path(folder, self.path.name)
                draft.write_text(json.dumps(content, indent=1))
                draft.replace(self.path)
        except OSError as error:
            log.warning(
                "cannot keep tile sizes in %s (%s), so they are timed again; set MOESPLIT_CACHE",
                self.path,
                error.strerror,
            )
