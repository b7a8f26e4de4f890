"""Shares the event loop between live streams and the work that a client can order in bulk."""

import asyncio
import time

TURN_SECONDS = 0.002


class Turns:
    """A queue for short stretches of work. However many tasks wait in it, the loop runs all others between two."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._ends_at = 0.0

    async def wait(self) -> None:
        """Returns at once while the current turn lasts."""
        if time.monotonic() >= self._ends_at:
            async with self._queue:
                await asyncio.sleep(0)
            self._ends_at = time.monotonic() + TURN_SECONDS
