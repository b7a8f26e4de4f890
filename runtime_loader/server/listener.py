"""Runs uvicorn on a thread of its own, which leaves the main thread free to load the model and take signals."""

import logging
import math
import socket
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn

from runtime_loader.errors import MpkcError
from runtime_loader.server.app import create_app
from runtime_loader.server.connection import Connection
from runtime_loader.server.service import Service

MAX_HEAD_BYTES = 32 << 10
_BACKLOG = 2048
_ACCEPTS_AT_ONCE = 32
_FLUSH_SECONDS = 2


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio has one number for the kernel's backlog and for the connections that it accepts without a pause."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)


@contextmanager
def listening(service: Service) -> Iterator[str]:
    """Serves HTTP while the context is open, and yields the server's URL."""
    host, port = service.settings.host, service.settings.port
    # uvicorn's warnings are all about a client's request, which gets a line of ours.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    options: dict[str, Any] = {
        "http": partial(Connection, service, OrderedDict()),
        "timeout_keep_alive": math.inf,  # A `Connection` keeps its own deadline.
    }
    config = uvicorn.Config(
        create_app(service),
        loop="asyncio",
        backlog=_ACCEPTS_AT_ONCE,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_config=None,
        access_log=False,
        **options,
    )
    server, listener = _Server(config), _bind(host, port)
    address = f"[{host}]" if ":" in host else host
    url = f"http://{address}:{listener.getsockname()[1]}"
    # A daemon, so that a client that has stopped reading cannot keep the process alive.
    thread = threading.Thread(target=server.run, args=([listener],), name="mpkc-http", daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join(_FLUSH_SECONDS)


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # TypeError is for a name that can't be encoded.
        raise MpkcError(f"Cannot listen on {host} port {port}: {error}. Give another --host or --port.") from None
    # Connections inherit this option. Without it, a token can wait 40 ms for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
