"""Builds the `tokenizers` library's tokenizer from a checkpoint's files."""

import json
from typing import TYPE_CHECKING, NamedTuple

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import MpkcError, option
from runtime_loader.support.jsonfile import parse_json, refuse_lfs_pointer
from runtime_loader.text.conventions import Convention, Json, convention_for
from runtime_loader.text.files import MODEL_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from runtime_loader.text.special_tokens import DeclaredTokens
from runtime_loader.text.template import ChatTemplate, find_chat_template

if TYPE_CHECKING:
    import tokenizers


class TokenizerParts(NamedTuple):
    backend: "tokenizers.Tokenizer"
    template: ChatTemplate | None
    declared: DeclaredTokens


def load_parts(checkpoint: Checkpoint) -> TokenizerParts:
    config = checkpoint.read_json(TOKENIZER_CONFIG) or {}
    convention = convention_for(checkpoint.read_json(MODEL_CONFIG) or {}, config)
    backend = _load_backend(checkpoint, convention, config)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))

    declared = DeclaredTokens.from_checkpoint(checkpoint)
    declared.register(backend)
    return TokenizerParts(backend, find_chat_template(checkpoint, config, declared.template_variables()), declared)


def _load_backend(checkpoint: Checkpoint, convention: Convention, config: Json) -> "tokenizers.Tokenizer":
    import tokenizers

    data = checkpoint.read_bytes(TOKENIZER)
    if data is None:
        raise MpkcError(
            f"There is no {TOKENIZER} in {checkpoint.source}, so text can't be turned into tokens. Use a checkpoint "
            f"that has one ({option('weights')}), or make it with transformers: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(MODEL)."
        )
    where = checkpoint.source.describe_file(TOKENIZER)
    refuse_lfs_pointer(data, where)
    if convention.steps:
        definition = parse_json(data, where)
        data = json.dumps(definition | convention.steps(definition, config)).encode()
    try:
        return tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # The library raises the base class.
        raise MpkcError(
            f"{where} is not a valid tokenizer ({error}). Fetch it again, or upgrade the tokenizers package."
        ) from error
