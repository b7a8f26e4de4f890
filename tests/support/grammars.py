"""Grammars for models that have no tokenizer of their own."""

from functools import cache
from itertools import chain, islice, product
from string import ascii_lowercase, digits

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from runtime_loader.text import Tokenizer
from runtime_loader.text.grammar import Grammars, regex_rule

END = 0
PATTERN = r"[a-f]{3,6}(-[0-9]{2}|:[g-z]{2,5}){2,3}\."


@cache
def _backend(size):
    """The end token, the 256 bytes, and then ever longer words."""
    words = ("".join(word) for length in (2, 3, 4) for word in product(ascii_lowercase + digits, repeat=length))
    pieces = islice(chain(["</s>"], sorted(pre_tokenizers.ByteLevel.alphabet()), words), size)
    backend = tokenizers.Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.add_special_tokens(["</s>"])
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return backend


@cache
def grammars_for(size):
    return Grammars(Tokenizer(_backend(size), None, None), size, [END])


def regex_grammar(size, pattern=PATTERN):
    return grammars_for(size).compile(f"start: {regex_rule(pattern)}")


def text_of(size, tokens):
    return _backend(size).decode(list(tokens))


def allowed_after(grammar, output):
    """Straight from llguidance."""
    matcher = grammar.matchers[0].deep_copy()
    assert matcher.consume_tokens(list(output))
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: grammar.vocab_size] > 0
