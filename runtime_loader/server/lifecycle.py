"""The server's life: listen, load, warm up, serve, and then drain or fail."""

import gc
import logging
import math
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from runtime_loader.engine import Engine
from runtime_loader.errors import MpkcError
from runtime_loader.server import Settings
from runtime_loader.server.errors import ApiError, engine_failure
from runtime_loader.server.listener import listening
from runtime_loader.server.model import ServedModel
from runtime_loader.server.service import Service

logger = logging.getLogger("mpkc")

_POLL_SECONDS = 0.05
_ABORT_SECONDS = 2
_SWITCH_SECONDS = 0.0005


def serve(load_engine: Callable[[], Engine], settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT, and raises after a fault. It must run on the main thread."""
    service = Service(settings)
    _allow_all_files()
    with _sigterm_interrupts(), suppress(KeyboardInterrupt), listening(service) as url:
        logger.info("Listening on %s", url)
        with load_engine() as engine:
            model = warm_up(engine, settings)
            _shorten_pauses()
            with suppress(KeyboardInterrupt):
                service.open(model)
                logger.info("Serving %r at %s/v1", model.name, url)
                _wait_until(lambda: engine.fault is not None)
            _shut_down(service, engine)


def warm_up(engine: Engine, settings: Settings) -> ServedModel:
    """Takes the KV pool and runs the kernel once, so that a server that cannot answer never turns healthy."""
    engine.reserve_for_serving()
    model = ServedModel(engine, settings)
    model.warm_up()
    list(engine.submit([0], max_new_tokens=1, sampling=engine.default_sampling))
    return model


def _allow_all_files() -> None:
    """The usual soft limit of 1,024 open files is below the server's limit on connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # The system's own maximum can be below the hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _shorten_pauses() -> None:
    # While a worker runs Python, the event loop waits this long for the GIL after each read and each write.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A full collection stops every thread, and need not visit what lives as long as the process.


def _shut_down(service: Service, engine: Engine) -> None:
    service.drain()
    if engine.fault is None:
        with suppress(KeyboardInterrupt):
            logger.info("Draining %d requests. A second signal ends them at once.", service.in_flight)
            _wait_until(lambda: not service.in_flight or engine.fault is not None, service.settings.drain_seconds)
    fault = engine.fault
    stopped = ApiError(503, "The server shut down before the answer was complete. Try again.", code="draining")
    service.abort_all(engine_failure(fault) if fault else stopped)
    with suppress(KeyboardInterrupt):
        _wait_until(lambda: not service.in_flight, _ABORT_SECONDS)
    if fault:
        raise MpkcError(f"The engine failed, and the requests in flight with it. {fault}") from fault


def _wait_until(condition: Callable[[], bool], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
