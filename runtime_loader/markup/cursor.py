"""A position in text that is still arriving.

A parser is a generator that reads through a cursor, and yields whenever the text so far doesn't settle what it asks.
So it never sees where the text was cut into chunks, and no chunk makes it start again.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import Self, TypeVar

from runtime_loader.text.control_tokens import any_of

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

_SPACES = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not what the format has here. The cursor is at the first character that doesn't fit."""


class Cursor:
    def __init__(self) -> None:
        self.has_ended = False
        self._text, self._index = "", 0
        self._earlier: list[str] = []
        """The text before `_text`, in pieces, so that a new chunk is joined only to what is unread."""
        self._earlier_length = 0

    @classmethod
    def over(cls, text: str) -> Self:
        cursor = cls()
        cursor.feed(text)
        cursor.has_ended = True
        return cursor

    def feed(self, text: str) -> None:
        self._earlier.append(self._text[: self._index])
        self._earlier_length += self._index
        self._text, self._index = self._text[self._index :] + text, 0

    @property
    def position(self) -> int:
        return self._earlier_length + self._index

    def rewind(self, position: int) -> None:
        pieces = [self._text]
        while self._earlier_length > position:
            pieces.append(self._earlier.pop())
            self._earlier_length -= len(pieces[-1])
        self._text, self._index = "".join(reversed(pieces)), position - self._earlier_length

    def is_at_end(self) -> Reading[bool]:
        while self._index == len(self._text) and not self.has_ended:
            yield
        return self._index == len(self._text)

    def peek(self, *tags: str) -> Reading[str | None]:
        """The first of the tags that comes next."""
        for tag in tags:
            while tag.startswith(ahead := self._text[self._index : self._index + len(tag)]):
                if ahead == tag:
                    return tag
                if self.has_ended:
                    break
                yield
        return None

    def take(self, *tags: str) -> Reading[str | None]:
        tag = yield from self.peek(*tags)
        self._index += len(tag or "")
        return tag

    def take_all(self) -> str:
        """Reads what has arrived."""
        text, self._index = self._text[self._index :], len(self._text)
        return text

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Reads a run of one class of characters, such as `[0-9]*`."""
        pieces = []
        while match := run.match(self._text, self._index):
            pieces.append(match[0])
            self._index = match.end()
            if self._index < len(self._text) or self.has_ended:
                break
            yield
        return "".join(pieces)

    def spaces(self) -> Reading[str]:
        return self.span(_SPACES)

    def characters(self, count: int) -> Reading[str]:
        """Fewer only at the end of the text."""
        while len(self._text) < self._index + count and not self.has_ended:
            yield
        text = self._text[self._index : self._index + count]
        self._index += len(text)
        return text

    def expect(self, *words: str) -> Reading[None]:
        """Reads the words in order. White space before each is free, so words that are white space ask for nothing."""
        for word in filter(None, map(str.strip, words)):
            yield from self.spaces()
            if not (yield from self.take(word)):
                raise Mismatch

    def accept(self, *words: str) -> Reading[bool]:
        """Reads all the words, or nothing."""
        start = self.position
        try:
            yield from self.expect(*words)
        except Mismatch:
            self.rewind(start)
            return False
        return True

    def until(self, tags: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Hands on the text before the next of the tags, and stays in front of that tag. None is the text's end.

        No tag may lie inside another, except at its end.
        """
        whole, begun, longest = _patterns(tuple(tags))
        while not (match := whole.search(self._text, self._index)):
            start = max(self._index, len(self._text) - longest)
            held = None if self.has_ended else begun.search(self._text, start)
            self._hand_on(held.start() if held else len(self._text), sink)
            if self.has_ended:
                return None
            yield
        self._hand_on(match.start(), sink)
        return match[0]

    def _hand_on(self, end: int, sink: Sink) -> None:
        text, self._index = self._text[self._index : end], end
        if text:
            sink(text)


@lru_cache(256)
def _patterns(tags: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    beginnings = {tag[:size] for tag in tags for size in range(1, len(tag))}
    return re.compile(any_of(tags)), re.compile(rf"{any_of(beginnings)}\Z"), max(map(len, tags), default=0)


def settled(reading: Reading[_T]) -> _T:
    """The result of reading a text that has ended, which never waits."""
    try:
        next(reading)
    except StopIteration as stop:
        result: _T = stop.value
        return result
    raise AssertionError("the cursor's text has not ended")
