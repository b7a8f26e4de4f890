"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import re
from collections.abc import Iterable, Mapping, Sequence

from runtime_loader.text.grammar import literal

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]/?"


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def declare(self) -> str:
        """The name of a rule that is defined later, and so may refer to itself."""
        self._lines.append("")
        return f"rule_{len(self._lines)}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")

    def rule(self, expression: str) -> str:
        return self._named("rule_{}", expression)

    def words(self, words: Iterable[str]) -> str:
        """A tag that the vocabulary has is that one token. No text in a grammar could match a special token."""
        spellings = (
            f"<[{self._tokens[word]}]>" if word in self._tokens else SPACE if word.isspace() else literal(word)
            for word in words
        )
        return " ".join(spellings)

    def text(self, banned: Sequence[str], shape: str = ANY_TEXT) -> str:
        """Text that spells none of the banned tags. The parser sees only text, and would take it for the tag."""
        tags = "|".join(re.sub(r"[^\w]", lambda match: rf"\x{{{ord(match[0]):x}}}", tag) for tag in banned)
        return self._named("TEXT_{}", f"{shape} & ~/(?s:.*)(?:{tags})(?s:.*)/")

    def text_before(self, tag: str, banned: Sequence[str] = (), shape: str = ANY_TEXT, padding: str = "") -> str:
        """Text, the padding and the tag."""
        text = self.text([*dict.fromkeys([tag, *banned])], shape) + (f" {literal(padding)}" if padding else "")
        if tag in self._tokens:
            return f"{self._named('TEXT_{}', text)} {self.words([tag])}"
        # The lexer never backs up, so it would read the start of the tag as more text if they were two lexemes.
        return self._named("rule_{}", f"{text} {literal(tag)}", "[lazy]")

    def _named(self, pattern: str, expression: str, options: str = "") -> str:
        if (key := (pattern + options, expression)) not in self._names:
            self._names[key] = pattern.format(len(self._lines) + 1)
            self._lines.append(f"{self._names[key]}{options}: {expression}")
        return self._names[key]
