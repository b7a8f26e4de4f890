"""The bodies of requests, from their first byte until they have become prompts."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from runtime_loader.server import Settings
from runtime_loader.server.errors import ApiError, client_left

Result = TypeVar("Result")

SMALL_BYTES = 64 << 10
"""A body up to this size never waits for a larger one, and is never refused because of them."""
FULL_BODIES = 64
"""How many bodies of the largest size the server holds at once."""


class Bodies:
    def __init__(self, settings: Settings) -> None:
        self._limit, self._seconds = settings.max_body_bytes, settings.idle_seconds
        self._held_bytes = 0
        # Few threads, since each multiplies a body's size in memory and competes with the event loop for the GIL.
        self._small_workers = ThreadPoolExecutor(2, "mpkc-small-bodies")
        self._large_workers = ThreadPoolExecutor(1, "mpkc-large-bodies")

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytearray]:
        """The body is emptied on exit, whatever still refers to it."""
        body = bytearray()
        try:
            await self._read(request, body)
            yield body
        finally:
            self._held_bytes -= len(body)
            body.clear()

    async def process(self, work: Callable[[bytearray], Result], body: bytearray) -> Result:
        """Runs `work` off the event loop."""
        workers = self._small_workers if len(body) <= SMALL_BYTES else self._large_workers
        return await asyncio.get_running_loop().run_in_executor(workers, work, body)

    async def _read(self, request: Request, body: bytearray) -> None:
        """Counts the bytes as they arrive, because a chunked body declares no length."""
        self._require_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(self._seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._held_bytes += len(chunk)
                    self._require_size(len(body))
                    if len(body) > SMALL_BYTES and self._held_bytes > FULL_BODIES * self._limit:
                        raise ApiError(429, "The server holds too many large requests. Try again.", code="bodies_full")
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {self._seconds:g} s.", code="body_too_slow") from None
        except ClientDisconnect:
            raise client_left() from None

    def _require_size(self, size: int) -> None:
        if size > self._limit:
            message = f"The body is larger than the server's limit of {self._limit} bytes. Shorten it."
            raise ApiError(413, message, code="body_too_large")
