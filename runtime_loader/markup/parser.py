"""What all parsers share: chunks of text go in, and the parts that they settle come out."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence

from runtime_loader.markup.cursor import Cursor, Reading
from runtime_loader.markup.parts import CallDelta, Json, Parts
from runtime_loader.markup.schemas import ANY, Schema

SHORT_ID_LENGTH = 9


class Text:
    """Collects the content or the reasoning. White space next to a tag is dropped, so it waits for what follows."""

    def __init__(self) -> None:
        self.has_begun = False
        self._ready: list[str] = []
        self._spaces: list[str] = []
        self._is_after_tag = False

    def write(self, text: str) -> None:
        if self._is_after_tag:
            text = text.lstrip()
        if words := text.rstrip():
            self._ready += [*self._spaces, words]
            self._spaces, self._is_after_tag, self.has_begun = [], False, True
        self._spaces.append(text[len(words) :])

    def write_now(self, text: str) -> None:
        """For text that no tag can follow."""
        self.write(text)
        self.flush()

    def meet_tag(self) -> None:
        self._spaces, self._is_after_tag = [], True

    def flush(self) -> None:
        self._ready += self._spaces
        self._spaces = []

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class Parser(ABC):
    """Takes one answer apart. The result is the same wherever its text is cut into chunks."""

    def __init__(self, tools: Sequence[Json], one_call: bool, has_short_ids: bool = False) -> None:
        self.calls = 0
        """How many calls have begun."""
        self.is_complete = False
        """Whether the markup has ended the answer, so that further text would be ignored."""
        functions = [tool["function"] for tool in tools]
        self._schemas = {function["name"]: Schema(function.get("parameters") or ANY) for function in functions}
        self._one_call, self._has_short_ids = one_call, has_short_ids
        self._cursor, self._is_cut_off = Cursor(), False
        self._reasoning, self._content = Text(), Text()
        self._deltas: list[tuple[CallDelta, list[str]]] = []
        self._reading = self._read()

    def push(self, text: str) -> Parts:
        """The parts that this text settles."""
        self._advance(text)
        return self._take()

    def finish(self, text: str, is_cut_off: bool) -> Parts:
        """Reads the last text, and holds nothing back. An answer is cut off if a limit ended it."""
        self._cursor.has_ended, self._is_cut_off = True, is_cut_off
        self._advance(text)
        self._reasoning.flush()
        self._content.flush()
        return self._take()

    @abstractmethod
    def _read(self) -> Reading[None]:
        """Reads the whole answer."""

    def _advance(self, text: str) -> None:
        if not self.is_complete:
            self._cursor.feed(text)
            next(self._reading, None)

    def _take(self) -> Parts:
        calls = [CallDelta(call.index, call.id, call.name, "".join(pieces)) for call, pieces in self._deltas]
        self._deltas = []
        return Parts(self._reasoning.take(), self._content.take(), calls)

    def _begin_call(self, name: str) -> None:
        length = SHORT_ID_LENGTH if self._has_short_ids else 24
        letters = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))
        self._deltas.append((CallDelta(self.calls, letters if self._has_short_ids else f"call_{letters}", name), []))
        self.calls += 1

    def _write_arguments(self, text: str) -> None:
        if text:
            self._deltas = self._deltas or [(CallDelta(self.calls - 1), [])]
            self._deltas[-1][1].append(text)
