"""The images' health check, whichever command the container runs."""

import os
import sys
from http.client import HTTPConnection, HTTPException


def _port(variable: str, default: int) -> int:
    port = os.environ.get(variable, "").rpartition(":")[2].strip()
    return int(port) if port.isdecimal() else default


def main() -> int:
    # The gateway comes first, since under `serve` it answers for all of the services.
    for port in _port("MOESPLIT_PORT", 8000), _port("MOESPLIT_METRICS_LISTEN", 9090):
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        try:
            connection.request("GET", "/health")
            reply = connection.getresponse()
            print(reply.read().decode(errors="replace").strip())
        except ConnectionRefusedError:
            continue
        except (OSError, HTTPException) as error:
            print(f"port {port}: {error}")
            return 1
        return int(reply.status != 200)
    print("nothing is listening yet")
    return 1


if __name__ == "__main__":
    sys.exit(main())
