"""What `--quantize` costs in accuracy: `python -m benchmarks.quantization [MODEL]`. It needs torch, and no GPU.

transformers runs the model in FP32, once as it is and once with the weights that the kernel decodes.
"""

import sys
from collections.abc import Iterable
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from mpkc.frontend import lower_model
from mpkc.oracle import run_reference
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.text import Tokenizer
from runtime_loader.weights.formats import quantized_formats

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 2048
TEXT = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "exceptions", "import")).split())
"""Prose of the Python language reference, which every Python has."""


def log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def print_accuracy(heading: str, runs: Iterable[tuple[str, NDArray[np.float32]]], next_tokens: list[int]) -> None:
    """Each run has a name and logits, and is compared with the first."""
    print(f"{heading}  Perplexity  KL divergence  Same likeliest token")
    for number, (name, logits) in enumerate(runs):
        actual = log_probabilities(logits)
        if number == 0:
            plain = actual
        perplexity = np.exp(-actual[np.arange(len(actual)), next_tokens].mean())
        divergence = (np.exp(plain) * (plain - actual)).sum(axis=1).mean()
        agreement = (plain.argmax(axis=1) == actual.argmax(axis=1)).mean()
        print(f"{name:<{len(heading)}}  {perplexity:>10.2f}  {divergence:>13.4f}  {agreement:>20.1%}")


def main(model: str = MODEL) -> None:
    checkpoint = open_checkpoint(model)
    folder = next(iter(checkpoint.weight_files().values())).parent
    tokens = Tokenizer.from_checkpoint(checkpoint).encode_raw(TEXT)[: TOKENS + 1]

    def logits_with(code: str | None) -> NDArray[np.float32]:
        return run_reference(folder, tokens[:-1], origins=lower_model(checkpoint.config(), code).graph.origins).logits

    print_accuracy(
        "Weights", ((code or "bf16", logits_with(code)) for code in (None, *quantized_formats())), tokens[1:]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
