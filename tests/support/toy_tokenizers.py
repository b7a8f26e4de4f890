"""Small tokenizers of each kind, and checkpoints that hold only them."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import Qwen2Tokenizer

from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.text import Tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[assistant]{% endif %}"


def bpe(pieces, merges, **options):
    vocabulary = [*SPECIAL, *pieces, *(left + right for left, right in merges)]
    backend = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocabulary)}, merges, **options))
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend


def byte_level():
    """The last merge is the end of one 'é' and the start of the next, so it never ends on a character."""
    backend = bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), [("Ġ", "a"), ("Ġ", "Ġ"), ("1", "2"), ("©", "Ã")])
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def qwen():
    """Qwen's published tokenizer.json has the same steps as its class."""
    backend, steps = byte_level(), Qwen2Tokenizer().backend_tokenizer
    backend.normalizer, backend.pre_tokenizer = steps.normalizer, steps.pre_tokenizer
    return backend


def byte_fallback():
    backend = bpe([*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab�"], [("▁", "a"), ("▁", "▁")], byte_fallback=True)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def metaspace():
    """Its pre-tokenizer adds a space only at the very start, and its decoder drops the first token's."""
    backend = byte_fallback()
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    return backend


def unigram():
    """As in SentencePiece, the special tokens are the likeliest pieces."""
    pieces = [(piece, -5.0) for piece in (*"▁abé</s>.", "▁a", "▁▁")]
    backend = tokenizers.Tokenizer(models.Unigram([(token, 0.0) for token in SPECIAL] + pieces, unk_id=0))
    backend.add_special_tokens(SPECIAL)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return backend


def word_piece():
    """Its decoder puts spaces between words, and cleans up those before punctuation."""
    pieces = [*SPECIAL, *"ab.,<>", "##a", "##b", "n't", "do"]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="<unk>"))
    backend.add_special_tokens(SPECIAL)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=True)
    return backend


KINDS = [byte_level, byte_fallback, metaspace, unigram, word_piece]


def write_json(path, value):
    path.write_text(json.dumps(value))


def save(folder, backend=None, model_type="llama", **config):
    (backend or byte_level()).save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", defaults | config)
    write_json(folder / "config.json", {"model_type": model_type})
    return folder


def load(model):
    return Tokenizer.from_checkpoint(open_checkpoint(model))
