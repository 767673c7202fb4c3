"""TLS and the shared token, for grpcio and for the thin ends alike."""

import hmac
import logging
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc

from moesplit.errors import MoesplitError
from moesplit.net.address import Address
from moesplit.text.text_files import read_text, secret_lines

log = logging.getLogger(__name__)

WRONG_TOKEN = "the token is missing or wrong; give both ends the same --token"


def _read(path: str | None) -> bytes | None:
    """For grpcio, which unlike Python's ssl takes no BOM. Text around the PEM may be anything."""
    if not path:
        return None
    text = read_text(Path(path), "replace")
    if "\ufeff" in text:  # as `cat` leaves it. Both would skip the certificate after it
        raise MoesplitError(f"cannot use {path}: it has a byte order mark (BOM) in its middle")
    return text.encode()


class _Pems(NamedTuple):
    cert: bytes | None
    key: bytes | None
    ca: bytes | None
    client_ca: bytes | None


class _Files(NamedTuple):
    """As they were last read."""

    tokens: list[str]
    pems: _Pems
    server_context: ssl.SSLContext | None
    client_context: ssl.SSLContext | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Security:
    """What a process shows to its peers, and asks of them. The files are PEM.

    Unix sockets take the token but no TLS, since file permissions guard them.
    """

    token: str | None = field(default=None, repr=False)  # sent to servers, and asked of clients
    tls_cert: str | None = None  # listeners speak TLS with it, and clients show it when asked
    tls_key: str | None = None
    tls_ca: str | None = None  # connect with TLS, to servers that it has signed
    tls_client_ca: str | None = None  # accept only clients that it has signed
    tls_name: str | None = None  # the name in servers' certificates, if not the one connected to
    token_file: str | None = None  # in place of `token`. Its first is sent, and all are accepted
    _files: _Files = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.token is not None and self.token_file:
            raise MoesplitError("give --token or --token-file, not both")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise MoesplitError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise MoesplitError("--tls-client-ca needs --tls-cert and --tls-key")
        if self.tls_name and not self.tls_ca:
            raise MoesplitError("--tls-name needs --tls-ca")
        object.__setattr__(self, "_files", self._read_files())

    def __reduce__(self) -> tuple[Callable[[], "Security"], tuple[()]]:
        """A copy reads the files itself, since contexts cannot be pickled."""
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        return partial(Security, **given), ()

    def reload(self) -> None:
        """Reads the files again, for later calls and connections. A failure changes nothing."""
        object.__setattr__(self, "_files", self._read_files())
        if self.token_file or self.tls_cert or self.tls_ca:
            log.info("read the tokens and certificates again")

    def _read_files(self) -> _Files:
        tokens = [] if self.token is None else [self.token]
        if self.token_file:
            tokens = list(secret_lines(Path(self.token_file)).values())
        if not all(each.isascii() and each.isprintable() and each.strip() for each in tokens):
            raise MoesplitError("the token must be printable ASCII, and not empty")
        pems = _Pems(*map(_read, (self.tls_cert, self.tls_key, self.tls_ca, self.tls_client_ca)))
        # These also check the files, for which grpcio would give no cause.
        server = (
            self._context(ssl.PROTOCOL_TLS_SERVER, self.tls_client_ca) if self.tls_cert else None
        )
        client = self._context(ssl.PROTOCOL_TLS_CLIENT, self.tls_ca) if self.tls_ca else None
        return _Files(tokens, pems, server, client)

    @property
    def pems(self) -> _Pems:
        return self._files.pems

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return tuple(("authorization", f"Bearer {token}") for token in self._files.tokens[:1])

    def accepts(self, authorization: str) -> bool:
        given = authorization.encode(errors="replace")
        wanted = [f"Bearer {token}".encode() for token in self._files.tokens]
        return not wanted or any(hmac.compare_digest(given, each) for each in wanted)

    def _context(self, protocol: ssl._SSLMethod, authority: str | None) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.set_alpn_protocols(["h2"])
        try:
            if files := authority:
                context.load_verify_locations(authority)
                context.verify_mode = ssl.CERT_REQUIRED
            if self.tls_cert:
                files = f"{self.tls_cert} with the key {self.tls_key}"
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except ssl.SSLError as error:
            cause = (error.reason or "not PEM, or encrypted").lower().replace("_", " ")
            raise MoesplitError(f"cannot use {files}: {cause}") from None
        except OSError as error:
            raise MoesplitError(f"cannot read {files}: {error.strerror}") from None
        return context

    def server_context(self, address: Address) -> ssl.SSLContext | None:
        return None if address.path else self._files.server_context

    def client_context(self, address: Address) -> ssl.SSLContext | None:
        return None if address.path else self._files.client_context

    def server_credentials(self, address: Address) -> grpc.ServerCredentials | None:
        def current() -> grpc.ServerCertificateConfiguration:
            pems = self.pems
            pair = pems.key or b"", pems.cert or b""
            return grpc.ssl_server_certificate_configuration([pair], pems.client_ca)

        if address.path or not self.tls_cert:
            return None
        return grpc.dynamic_ssl_server_credentials(current(), current, bool(self.tls_client_ca))

    def channel_credentials(self, address: Address) -> grpc.ChannelCredentials | None:
        if address.path or not self.tls_ca:
            return None
        pems = self.pems
        return grpc.ssl_channel_credentials(pems.ca, pems.key, pems.cert)

    def server_name(self, address: Address) -> str:
        return self.tls_name or address.resolved_from or address.host

    def warn_if_open(self, address: Address) -> None:
        risks = []
        if not (self.metadata or self.tls_client_ca):
            risks.append("anyone who reaches it can use it (set --token or --tls-client-ca)")
        if not self.tls_cert:
            risks.append("its traffic can be read (set --tls-cert and --tls-key)")
        if risks and not address.is_loopback:
            log.warning("%s is beyond loopback, where %s", address, " and ".join(risks))
