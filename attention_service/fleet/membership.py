"""Turns `--experts` into addresses, again and again: files are reread, and names looked up."""

import logging
import socket
from collections.abc import Sequence
from pathlib import Path

from moesplit.errors import MoesplitError
from moesplit.host import process
from moesplit.net.address import Address
from moesplit.text.text_files import read_text

log = logging.getLogger(__name__)

MAX_NODES = 256
_MAX_FILE_BYTES = 1 << 20


def _read(path: Path) -> str:
    return read_text(path, "replace", _MAX_FILE_BYTES)  # a comment may be in any encoding


def _parse_list(path: Path, text: str) -> list[Address]:
    """Addresses, apart by lines, commas or spaces. A # starts a comment."""
    addresses: list[Address] = []
    for number, line in enumerate(text.splitlines(), 1):
        entries = line.partition("#")[0].replace(",", " ").split()
        if any("\N{REPLACEMENT CHARACTER}" in entry for entry in entries):
            raise MoesplitError(f"{path}, line {number}: it is not text in UTF-8")
        try:
            addresses += map(Address.parse, entries)
        except MoesplitError as error:
            raise MoesplitError(f"{path}, line {number}: {error}") from None
    return addresses


def _resolve(name: Address) -> list[Address]:
    try:
        found = socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise MoesplitError(f"cannot look up {name.host}: {error}") from None
    # A host with both kinds of address is one node.
    found = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return [
        Address(host, name.port, resolved_from=name.host)
        for host in sorted({str(e[4][0]) for e in found})
    ]


class Membership:
    """A file or a name that fails keeps the addresses that it gave last."""

    def __init__(self, sources: Sequence[Address | str]) -> None:
        """A string is @FILE, which must be readable now, unless this process is a restart."""
        self._sources = sources
        self._last: dict[Address | str, list[Address]] = {}
        for source in sources:
            try:
                if isinstance(source, str):
                    self._last[source] = self._reread(source)
            except MoesplitError:
                if not process.is_restart():
                    raise
        self.problems: dict[Address | str, str] = {}
        self.is_fixed = all(isinstance(s, Address) and (s.path or s.is_ip) for s in sources)

    def names_this_host(self) -> bool:
        """As far as that shows without looking up a name."""
        listed = [*self._sources, *(a for addresses in self._last.values() for a in addresses)]
        known = [a for a in listed if isinstance(a, Address) and (a.is_ip or a.is_loopback)]
        return any(address.is_on_this_host() for address in known)

    def _reread(self, source: str) -> list[Address]:
        """A failed `command > FILE` leaves it blank. Comments alone are someone's doing."""
        path = Path(source[1:])
        text = _read(path)
        addresses = _parse_list(path, text)
        is_meant = bool(text.strip()) and len(self._sources) > 1
        if self._last.get(source) and not (addresses or is_meant):
            raise MoesplitError(f"{path} is empty of addresses")
        return addresses

    def addresses(self) -> list[Address]:
        problems: dict[Address | str, str] = {}

        def expand(source: Address | str) -> list[Address]:
            if isinstance(source, Address) and (source.path or source.is_ip):
                return [source]
            try:
                self._last[source] = (
                    self._reread(source) if isinstance(source, str) else _resolve(source)
                )
            except MoesplitError as error:
                problems[source] = str(error)
                if self.problems.get(source) != str(error):
                    log.warning("%s; the nodes that it last gave stay listed", error)
            return [address for entry in self._last.get(source, []) for address in expand(entry)]

        addresses = list(dict.fromkeys(a for source in self._sources for a in expand(source)))
        if len(addresses) > MAX_NODES:
            problems["count"] = (
                f"--experts gives {len(addresses)} nodes, of which {MAX_NODES} are used"
            )
            if "count" not in self.problems:
                log.warning("%s", problems["count"])
        self.problems = problems
        return addresses[:MAX_NODES]
