"""Writes a checkpoint of noise in a config's shape, so that other engines can serve the same weights. It needs torch.

    python -m benchmarks.checkpoint configs/models/qwen3-8b.json noise/

Its tokenizer has a made-up word for each token, which gives a server the usual work of decoding.
"""

import json
from pathlib import Path

import click
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

_DEVIATION = 0.02


@click.command(help=__doc__)
@click.argument("config_path", metavar="CONFIG", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(config_path: Path, folder: Path) -> None:
    config = AutoConfig.for_model(**json.loads(config_path.read_bytes()))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)
    _write_tokenizer(folder, config.vocab_size)
    torch.manual_seed(0)
    tensors = {name: _noise(parameter.shape) for name, parameter in model.named_parameters()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _noise(shape: torch.Size) -> torch.Tensor:
    """Vectors are the weights of norms, and lie around 1."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(len(shape) == 1, _DEVIATION).cpu()


def _write_tokenizer(folder: Path, size: int) -> None:
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{number:x}" for number in range(size - 256))]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": words[-1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")


if __name__ == "__main__":
    main()
