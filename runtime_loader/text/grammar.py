"""Grammars for structured output, which llguidance compiles. A rule is an expression of its dialect of Lark."""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from runtime_loader.errors import UsageError
from runtime_loader.scheduling.guide import Grammar, mask_threads
from runtime_loader.text.tokenizer import Tokenizer
from runtime_loader.weights.layout import ceil_div

MAX_GRAMMAR_CHARACTERS = 1 << 20

_JSON_OPTIONS = {"whitespace_pattern": r"[ ]?|\r?\n[ \t]{0,40}", "coerce_one_of": False, "lenient": False}
"""Unbounded white space would let a model go on for ever. A keyword that can't be honoured is to be an error."""
_OPTIONS = '%llguidance {"no_forcing": true}\n'
"""Text that a grammar forces would otherwise go through the tokenizer, which finds special tokens in it."""
_LIMITS = LLParserLimits(verbose_errors=False)
_KEPT_GRAMMARS = 32
_CHARACTERS_OF_ALL_MATCHERS = 1 << 17
"""A large grammar gets fewer matchers, as each takes its own time and memory."""
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (2, 4, 6, 10, 30, ""))]
"""Sets of tokens that a mask can take whole. The short ones are for the last characters of a string with a limit."""


def json_rule(schema: Mapping[str, Any]) -> str:
    if not isinstance(schema, Mapping):
        raise UsageError(f"A JSON schema must be an object, not {type(schema).__name__}.")
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The schema is not JSON: {error}.") from None


def regex_rule(pattern: str) -> str:
    """The pattern must match the whole text. `\\d` and `\\w` are ASCII, as in a JSON schema."""
    if not isinstance(pattern, str) or not pattern:
        raise UsageError(f"A regular expression must be text that is not empty, not {pattern!r}.")
    # An unpaired backslash would escape the closing slash, and what follows would be read as grammar.
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise UsageError("The regular expression ends with a backslash that escapes nothing.")
    return f"/{regex_to_lark(_encodable(pattern), 'dw')}/"


def choice_rule(texts: Iterable[str]) -> str:
    choices = [] if isinstance(texts, str) else list(texts)
    if not choices or not all(isinstance(text, str) for text in choices):
        raise UsageError("The choices must be a list of at least one text.")
    return f"({' | '.join(map(literal, choices))})"


def literal(text: str) -> str:
    return json.dumps(_encodable(text)).replace("\x7f", "\\u007f")


def _encodable(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise UsageError("A grammar can't hold half of a surrogate pair, which is no character.")
    return text


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the latest. Making one takes about a second."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        if not end_tokens:
            raise UsageError("Structured output needs an end token, and the checkpoint names none (`eos_token_id`).")
        self._vocab_size, self._end_tokens = vocab_size, tuple(end_tokens)
        size = max(vocab_size, 1 + max(tokenizer.vocabulary().values()))
        try:
            self._vocabulary = LLTokenizer(tokenizer.definition(), size, list(end_tokens), _SLICES)
        except ValueError as error:
            raise UsageError(f"Structured output can't use this tokenizer: {error}.") from None
        self._compile = lru_cache(_KEPT_GRAMMARS)(self._compile_anew)

    def compile(self, source: str) -> Grammar:
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise UsageError(f"The grammar has {len(source)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}.")
        if self._compile(source).has_failed:
            self._compile.cache_clear()
        return self._compile(source)

    def _compile_anew(self, source: str) -> Grammar:
        matchers, count = deque([self._matcher(source)]), _CHARACTERS_OF_ALL_MATCHERS // (1 + len(source))
        with ThreadPoolExecutor(mask_threads()) as threads:
            matchers += threads.map(self._matcher, [source] * (min(count, mask_threads()) - 1))
        return Grammar(matchers, self._vocab_size, self._end_tokens, ceil_div(self._vocabulary.vocab_size, 32))

    def _matcher(self, source: str) -> LLMatcher:
        matcher = LLMatcher(
            self._vocabulary, LLMatcher.grammar_from_lark(_OPTIONS + source), log_level=0, limits=_LIMITS
        )
        matcher.compute_bitmask()  # Some faults show only now. Every copy also starts with this work done.
        if matcher.is_error():
            raise UsageError(f"The grammar can't be honoured: {_reason(matcher.get_error())}.")
        return matcher


def _reason(error: str) -> str:
    """Without the place in a source that the user never saw, and without the lines that quote it."""
    if error.startswith("NoExtensionBias"):
        return "no text can begin it"
    lines = [line.strip() for line in error.splitlines() if not re.fullmatch(r"\s*(\d* \|.*|\^*)", line)]
    return re.sub(r"at \d+\(\d+\): ", "", " ".join(lines))[:500].rstrip(".")
