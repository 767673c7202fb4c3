"""TLS and the shared token, for grpcio and for the thin ends alike."""

import hmac
import logging
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from moesplit.errors import MoesplitError
from moesplit.net.address import Address
from moesplit.text.text_files import read_text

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

    def __post_init__(self) -> None:
        if self.token is not None and not (
            self.token.isascii() and self.token.isprintable() and self.token.strip()
        ):
            raise MoesplitError("the token must be printable ASCII, and not empty")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise MoesplitError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise MoesplitError("--tls-client-ca needs --tls-cert and --tls-key")
        if self.tls_name and not self.tls_ca:
            raise MoesplitError("--tls-name needs --tls-ca")
        # grpcio would give no cause for a bad file.
        for path in (self.tls_cert, self.tls_key, self.tls_ca, self.tls_client_ca):
            _read(path)
        if self.tls_cert:
            self._context(ssl.PROTOCOL_TLS_SERVER, self.tls_client_ca)
        if self.tls_ca:
            self._context(ssl.PROTOCOL_TLS_CLIENT, self.tls_ca)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def accepts(self, authorization: str) -> bool:
        given = authorization.encode(errors="replace")
        return not self.token or hmac.compare_digest(given, f"Bearer {self.token}".encode())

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
        plain = address.path or not self.tls_cert
        return None if plain else self._context(ssl.PROTOCOL_TLS_SERVER, self.tls_client_ca)

    def client_context(self, address: Address) -> ssl.SSLContext | None:
        plain = address.path or not self.tls_ca
        return None if plain else self._context(ssl.PROTOCOL_TLS_CLIENT, self.tls_ca)

    def server_credentials(self, address: Address) -> grpc.ServerCredentials | None:
        if address.path or not self.tls_cert:
            return None
        pair = _read(self.tls_key) or b"", _read(self.tls_cert) or b""
        return grpc.ssl_server_credentials(
            [pair], _read(self.tls_client_ca), bool(self.tls_client_ca)
        )

    def channel_credentials(self, address: Address) -> grpc.ChannelCredentials | None:
        if address.path or not self.tls_ca:
            return None
        return grpc.ssl_channel_credentials(*map(_read, (self.tls_ca, self.tls_key, self.tls_cert)))

    def server_name(self, address: Address) -> str:
        return self.tls_name or address.resolved_from or address.host

    def warn_if_open(self, address: Address) -> None:
        risks = []
        if not (self.token or self.tls_client_ca):
            risks.append("anyone who reaches it can use it (set --token or --tls-client-ca)")
        if not self.tls_cert:
            risks.append("its traffic can be read (set --tls-cert and --tls-key)")
        if risks and not address.is_loopback:
            log.warning("warning: %s is beyond loopback, where %s", address, " and ".join(risks))
