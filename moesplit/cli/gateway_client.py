"""How the commands call a gateway."""

import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from moesplit.config.tools import GatewayAccess
from moesplit.errors import InvalidRequest, MoesplitError


def check(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    if response.status_code == 401:
        fault = "another" if "Authorization" in response.request.headers else "an"
        raise MoesplitError(f"the server wants {fault} API key; give --api-key or MOESPLIT_API_KEY")
    try:
        message = json.loads(response.read())["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} answered with status {response.status_code}"
    raise (InvalidRequest if response.status_code == 400 else MoesplitError)(message)


@contextmanager
def gateway_client(url: str, access: GatewayAccess) -> Iterator[httpx.Client]:
    url = url if "://" in url else f"http://{url}"
    url = url.rstrip("/").removesuffix("/v1")
    headers = {b"Authorization": f"Bearer {access.api_key}".encode()} if access.api_key else {}
    try:
        tls = ssl.create_default_context(cafile=access.https_ca)
    except OSError as error:
        raise MoesplitError(f"cannot use --https-ca {access.https_ca}: {error.strerror}") from None
    try:
        with httpx.Client(
            base_url=url, headers=headers, timeout=10, verify=tls, trust_env=False
        ) as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        remedy = "give --https-ca" if is_untrusted else "start `moesplit serve`, or give --url"
        if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError) and "http://" in url:
            remedy = "if it serves HTTPS, give --url with https://"
        raise MoesplitError(f"cannot reach {url}: {error}; {remedy}") from None
