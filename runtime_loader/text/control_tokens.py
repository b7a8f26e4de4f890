"""Tells the control tokens that a chat template writes from those that other text only spells.

A control token is a special token, or an added token with which the template frames turns. The template's own text is
marked before it is rendered, and the messages are left as they are. So however a template cuts, joins or quotes them,
they yield no marked token.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from typing import Self

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
TAGS = (THINK, END_THINK, CALL, END_CALL)
"""The markup of answers. Clients see it as text, and may send it back in the assistant's turns."""
_OTHER_CALL_TAGS = (
    "<|tool_call|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<function_calls>",
    "</function_calls>",
)
"""Templates that ignore `tool_calls` expect past calls in the assistant's content, between such tags."""

# A mark is a secret number, because digits pass unchanged through `tojson`, `repr` and changes of case.
_SECRET = f"{secrets.randbits(128):039}"
_WHOLE, _OPENED = f"{_SECRET}0", f"{_SECRET}1"
_MARK = re.compile(f"({_WHOLE}|{_OPENED})")
_WORD = re.compile(r"[^\W_]+")


class Marker:
    """Marks trusted text: before each of `tokens`, and after the opening of one, as in `'<|' + role + '|>'`."""

    def __init__(self, tokens: Collection[str]) -> None:
        openings = {token[:size] for token in tokens if not token[0].isalnum() for size in range(1, len(token))}
        self._token = re.compile(any_of(tokens))
        self._tags = [tag for tag in (*TAGS, *_OTHER_CALL_TAGS) if tag in tokens]
        self._opening = re.compile(rf"{any_of(openings)}(?=\Z|%s|\{{\w*\}})")

    def tokens(self, text: str) -> str:
        return self._token.sub(rf"{_WHOLE}\g<0>", text)

    def tags(self, text: str) -> str:
        for tag in self._tags:
            text = text.replace(tag, _WHOLE + tag)
        return text

    def openings(self, text: str) -> str:
        return self._opening.sub(rf"\g<0>{_OPENED}", text)


class ChatText(str):
    """A rendered conversation."""

    marks: list[int]
    """In ascending order, the index of one character in each control token that the template wrote."""

    @classmethod
    def from_marked(cls, marked: str, words: Collection[str]) -> Self:
        """A token that the template opened counts only if it goes on with a number or one of `words`.

        Templates also write `'<' + key + '>'` with the keys of a client's JSON.
        """
        parts = _MARK.split(marked)
        texts, kinds = parts[::2], parts[1::2]
        chat, position = cls("".join(texts)), 0
        chat.marks = []
        for before, kind, after in zip(texts[:-1], kinds, texts[1:], strict=True):
            position += len(before)
            if kind == _WHOLE:
                chat.marks.append(position)
            elif (word := first_word(after)).isdecimal() or (word and word in words):
                chat.marks.append(position - 1)
        return chat


def first_word(text: str) -> str:
    match = _WORD.match(text)
    return match[0].casefold() if match else ""


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


def any_of(strings: Iterable[str]) -> str:
    """A pattern that matches the longest of `strings` that fits, and nothing if there are none."""
    return f"(?:{'|'.join(map(re.escape, sorted(strings, key=len, reverse=True))) or '(?!)'})"
