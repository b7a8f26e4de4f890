"""How requests share the event loop, and how other threads wake it."""

import asyncio
import time
from collections import deque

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


class Alarm:
    """Sets events from other threads. The loop is woken once for all that come while it is busy."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._is_ringing = False

    def ring(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._is_ringing:
            self._is_ringing = True
            loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        """The flag is cleared first, so an event that finds it set is still seen."""
        self._is_ringing = False
        for _ in range(len(self._due)):
            self._due.popleft().set()
