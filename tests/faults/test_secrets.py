"""Keys and certificates as editors and scripts leave them."""

import codecs
from pathlib import Path

import pytest

from moesplit import ExpertClient, MoesplitError
from tests.support.certificates import flags_of
from tests.support.services import run


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("\ufeffsecret", "byte order mark"),
        ("secret\nother", "line break"),
        ("sec\u200bret", "200B"),
    ],
)
def test_a_key_that_nobody_could_send_is_refused_at_the_start(key, cause):
    result = run("gateway", "--attention", "unix:absent", MOESPLIT_API_KEY=key)

    assert result.returncode == 1
    assert cause in result.stderr
    assert "secret" not in result.stderr


def saved(path, folder, data):
    copy = folder / Path(path).name
    copy.write_bytes(data(Path(path).read_bytes()))
    return str(copy)


def test_pem_files_from_windows_work(certificates, services, tiny, tmp_path):
    cert, key, ca = (
        saved(path, tmp_path, lambda pem: codecs.BOM_UTF8 + pem.replace(b"\n", b"\r\n"))
        for path in (certificates.cert, certificates.key, certificates.ca)
    )
    security = certificates.mutual(tls_cert=cert, tls_key=key, tls_ca=ca, tls_client_ca=ca)
    flags = [flag for flag in flags_of(security) if not flag.startswith("--tls-ca")]

    node = services.expert(tiny.gguf, *flags, listen="127.0.0.1:0")

    with ExpertClient(node.address, security=security) as client:
        assert client.describe().architecture == "granitemoe"


@pytest.mark.parametrize(
    "data", [lambda pem: pem + codecs.BOM_UTF8 + pem, lambda pem: pem.decode().encode("utf-16")]
)
def test_other_pem_files_are_named(data, certificates, tmp_path):
    path = saved(certificates.ca, tmp_path, data)

    with pytest.raises(MoesplitError, match=path):
        certificates.mutual(tls_ca=path)
