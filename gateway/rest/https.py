"""The gateway's certificate, for HTTP and for chat over gRPC."""

import ssl

from moesplit.config.groups import HttpConfig
from moesplit.net.security import Security


class Https:
    def __init__(self, config: HttpConfig) -> None:
        self.security = Security(tls_cert=config.https_cert, tls_key=config.https_key)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if config.https_cert else None
        self._load()

    def reload(self) -> None:
        """Later connections get the new one."""
        self.security.reload()  # which checks the files first
        self._load()

    def _load(self) -> None:
        if self.context and self.security.tls_cert:
            self.context.load_cert_chain(self.security.tls_cert, self.security.tls_key, password="")
