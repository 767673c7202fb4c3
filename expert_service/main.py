"""`moesplit expert`."""

import logging
import secrets
import socket
from contextlib import ExitStack
from pathlib import Path

from expert_service import server
from expert_service.store import ExpertStore
from moesplit import rpc
from moesplit.address import Address
from moesplit.checkpoint import Checkpoint
from moesplit.cpu import Cpu
from moesplit.sources import resolve_model
from moesplit.v1 import experts_pb2 as pb

log = logging.getLogger(__name__)


def run(
    model: str,
    listen: Address,
    stream_listen: Address | None,
    name: str | None,
    threads: int | None,
    layers: range | None,
) -> None:
    main = rpc.Server(listen, server.SERVICE, server.MAX_CONNECTIONS, rpc.MAX_MESSAGE_BYTES)
    listen = main.address
    if stream_listen is None:
        stream_listen = (
            Address(path=f"{listen.path}.stream") if listen.path else Address(listen.host)
        )
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(stream_listen.listen())
        stream_listen = stream_listen.bound_to(listener)
        if stream_listen.path:
            cleanup.callback(Path(stream_listen.path).unlink, missing_ok=True)

        checkpoint = Checkpoint.open_supported(
            resolve_model(model, layers is None), lazily=bool(layers)
        )
        cpu = Cpu.start(threads)
        store = ExpertStore(checkpoint, cpu, layers)
        # Clients know this host by the name that they used for the first listener.
        same_host = stream_listen.is_wildcard or (listen.host and stream_listen.host == listen.host)
        description = pb.DescribeResponse(
            name=name or f"{socket.gethostname()}:{listen.path or listen.port}",
            architecture=checkpoint.architecture,
            layers=store.descriptions,
            stream_address=f":{stream_listen.port}" if same_host else str(stream_listen),
            instruction_set=cpu.isa,
            threads=cpu.threads,
            instance_id=secrets.token_hex(8),
        )
        del checkpoint  # with its vocabulary, which a node has no use for

        server.add_service(main.grpc, store, description)
        main.set_healthy(True)
        cleanup.enter_context(main.running())
        log.info(
            "listening on %s and %s: %.2f GB of experts in layers %d-%d, %s",
            listen,
            stream_listen,
            store.resident_bytes / 1e9,
            store.layers[0],
            store.layers[-1],
            cpu,
        )
        server.serve_thin(listener, store, cpu, description.instance_id)
