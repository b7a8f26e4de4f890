"""The text of one answer, for the commands and the server alike: decoding, then stop strings."""

from collections.abc import Collection, Iterable, Sequence

from runtime_loader.errors import UsageError
from runtime_loader.text.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800


class AnswerText:
    """Turns an answer's tokens into text as they arrive. Without a tokenizer, the text of token 7 is `<7>`.

    The text continues that of the tokens in `after`: a raw prompt, or none for an assistant's turn, which starts anew.
    It leaves out end tokens and all special tokens but `shown_tags`. Those that a stop string contains reach the
    matcher as lone surrogates, which no text holds, and are dropped behind it. No stop string ends within the
    first `min_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stops: Sequence[str],
        end_tokens: Collection[int],
        *,
        after: Sequence[int] = (),
        shown_tags: Collection[str] = (),
        min_tokens: int = 0,
    ) -> None:
        self.offset = 0
        """Where the last token starts in the text, in characters. The tokens of one character all start with it."""
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._stream = tokenizer.stream(after) if tokenizer else None
        self._decoded_characters = self._held_characters = 0
        self._tokens_before_stops = min_tokens

        names = tokenizer.special_names if tokenizer else {}
        self._tags = {token: name for token, name in names.items() if name in shown_tags}
        all_stops = "\n".join(stops)
        awaited = [token for token, name in names.items() if name in all_stops and token not in self._tags]
        self._stand_ins = {token: chr(_FIRST_SURROGATE + index) for index, token in enumerate(awaited)}
        self._drop_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        with_stand_ins = list(stops)
        for token in sorted(awaited, key=lambda token: -len(names[token])):
            with_stand_ins = [stop.replace(names[token], self._stand_ins[token]) for stop in with_stand_ins]
        self._as_given = dict(zip([*with_stand_ins, *stops], [*stops, *stops], strict=True))
        self._stops = StopStrings(self._as_given)

    @property
    def has_stopped(self) -> bool:
        return self._stops.hit

    @property
    def stop_string(self) -> str | None:
        return None if self._stops.found is None else self._as_given[self._stops.found]

    def push(self, token: int) -> str:
        """The text that this token settles, which may be none."""
        decoded = self._decode(token)
        self._place(token, decoded)
        self._tokens_before_stops -= 1
        text = self._stops.push(decoded + self._stand_ins.get(token, ""), self._tokens_before_stops < 0)
        return text.translate(self._drop_stand_ins)

    def finish(self) -> str:
        """The text that was held back."""
        rest = self._stream.flush() if self._stream else ""
        text = self._stops.push(rest, self._tokens_before_stops < 0) + self._stops.finish()
        return text.translate(self._drop_stand_ins)

    def _decode(self, token: int) -> str:
        if self._stream is None:
            return self._spelling(token).decode()
        if token in self._end_tokens or token in self._stand_ins:
            return self._stream.flush()
        if token in self._tags:
            return self._stream.flush() + self._tags[token]
        return self._stream.push(token)

    def _place(self, token: int, decoded: str) -> None:
        """Sets `offset`. The characters that the stream holds back are counted by their first bytes."""
        spelling = self._spelling(token)
        starts = [byte & 0xC0 != 0x80 for byte in spelling]
        offset = self._decoded_characters + max(0, self._held_characters - (starts[:1] == [False]))
        self._decoded_characters += len(decoded)
        self._held_characters = 0 if decoded else self._held_characters + sum(starts)
        if decoded and decoded.endswith(own := spelling.decode(errors="replace")):
            offset = self._decoded_characters - len(own)
        self.offset = max(self.offset, offset)

    def _spelling(self, token: int) -> bytes:
        if token in self._end_tokens:
            return b""
        if self._tokenizer is None:
            return f"<{token}>".encode()
        is_hidden = token in self._tokenizer.special_names and token not in self._tags
        return b"" if is_hidden else self._tokenizer.token_bytes(token)


class StopStrings:
    """The text ends before the stop string that is completed first, however it is cut into chunks."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = (stops,) if isinstance(stops, str) else tuple(stops)
        if not all(self._stops):
            raise UsageError("A stop string is empty, and would end every answer at once. Leave it out.")
        self._held = ""
        self.found: str | None = None

    @property
    def hit(self) -> bool:
        return self.found is not None

    def push(self, text: str, may_stop: bool = True) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return text
        if self.hit:
            return ""
        text = self._held + text
        # The held text may contain a stop string that came too early to count.
        starts = {stop: text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops}
        matches = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if matches and may_stop:
            _, start, self.found = min(matches)
            self._held = ""
            return text[:start]
        settled = min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[settled:]
        return text[:settled]

    def finish(self) -> str:
        """The text that was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if text[start] == stop[0] and stop.startswith(text[start:])), len(text))
