"""One client's connection. uvicorn speaks HTTP on it, and this adds a deadline, a limit and a share of the loop."""

import asyncio
from collections import OrderedDict
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from runtime_loader.server.errors import ApiError
from runtime_loader.server.service import Service

SPARE_CONNECTIONS = 1024
"""How many connections may be open beyond `max_queue`: for the batch, for probes and for the idle pools of proxies."""
_READ_BYTES = 16 << 10
"""The most bytes that are parsed in one turn. A body in chunks of one byte costs microseconds for each."""
_CHECKS_PER_DEADLINE = 25


class Connection(H11Protocol, asyncio.BufferedProtocol):
    def __init__(self, service: Service, by_last_read: "OrderedDict[Connection, None]", **options: Any) -> None:
        """`by_last_read` is shared: it holds the open connections, the one that has been quiet the longest first."""
        super().__init__(**options)
        self._service, self._by_last_read = service, by_last_read
        self._buffer = bytearray()
        self._unparsed = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watchdog = self.loop.create_task(self._drop_at_deadline())
        self._by_last_read[self] = None
        if len(self._by_last_read) > self._service.settings.max_queue + SPARE_CONNECTIONS:
            # The quietest makes room, so idle connections lock nobody out. If all others are busy, that is this one.
            next(connection for connection in self._by_last_read if connection._is_unanswered)._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._by_last_read.pop(self, None)
        self._watchdog.cancel()
        del self._watchdog  # Its traceback refers back here, and collecting such cycles stops every thread.
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = bytearray(_READ_BYTES)
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._by_last_read.move_to_end(self)
        self.transport.pause_reading()
        if not self._unparsed:
            self._parser = self.loop.create_task(self._parse_in_turn())
        self._unparsed += self._buffer[:nbytes]

    def send_400_response(self, msg: str) -> None:
        """uvicorn's own response is plain text, and raises if the answer has begun."""
        error = ApiError(400, "The request is not valid HTTP/1.1, or its headers are too long.", code="invalid_http")
        if self.conn.our_state is h11.IDLE:  # Otherwise the application has the request, and logs its end.
            self._service.note_refusal(error)
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            response = error.response(None, {"Connection": "close"})
            headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
            self.transport.write(b"HTTP/1.1 400 Bad Request\r\n%s\r\n%s" % (headers, response.body))
        self.transport.close()

    @property
    def _is_idle(self) -> bool:
        """Whether the application has no request from this connection. A half-sent head counts as none."""
        return self.cycle is None or self.cycle.response_complete

    @property
    def _is_unanswered(self) -> bool:
        """Whether closing this connection would cut no answer short."""
        return (self._is_idle or self.cycle.more_body) and not self.transport.get_write_buffer_size()

    async def _parse_in_turn(self) -> None:
        await self._service.input_turns.wait()
        data, self._unparsed = self._unparsed, b""
        if not self.transport.is_closing():
            if not self.flow.read_paused:
                self.transport.resume_reading()
            self.data_received(data)

    async def _drop_at_deadline(self) -> None:
        """Adds up the waits for one request's head, or for the reading of one answer, so a trickle gains no time."""
        waits = 0
        while waits < _CHECKS_PER_DEADLINE:
            before = self.cycle, self._is_idle
            await asyncio.sleep(self._service.settings.idle_seconds / _CHECKS_PER_DEADLINE)
            if self._unparsed:  # A request that has arrived is not to be lost while it waits for its turn.
                await asyncio.wait([self._parser])
            if (self.cycle, self._is_idle) != before:
                waits = 0
            elif self._is_idle or self.flow.write_paused:
                waits += 1
        self._drop()

    def _drop(self) -> None:
        """Aborts the connection, as `close` would wait for the client to read what is buffered."""
        self._by_last_read.pop(self, None)
        self.transport.abort()
