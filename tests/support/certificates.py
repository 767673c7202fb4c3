"""Certificates from throwaway authorities."""

import trustme

from moesplit import Security


class Certificates:
    """One authority, and one certificate that serves both for servers and for clients."""

    def __init__(self, folder, *names):
        authority = trustme.CA()
        leaf = authority.issue_cert(*names)
        self.ca, self.cert, self.key = (str(folder / f"{n}.pem") for n in ("ca", "cert", "key"))
        authority.cert_pem.write_to_path(self.ca)
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)

    def mutual(self, **changes):
        files = {
            "tls_cert": self.cert,
            "tls_key": self.key,
            "tls_ca": self.ca,
            "tls_client_ca": self.ca,
        }
        return Security(**files | changes)


def flags_of(security):
    values = {name: getattr(security, name) for name in security.__slots__ if name != "_files"}
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]
