"""What `--quantize` costs in accuracy: `python -m benchmarks.quantization [MODEL]`. It needs torch, and no GPU.

transformers runs the model in FP32, once as it is and once with the weights that the kernel decodes.
"""

import sys
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from mpkc.frontend import lower_model
from mpkc.oracle import run_reference
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.text import Tokenizer
from runtime_loader.weights.formats import quantized_formats

TOKENS = 2048
TOPICS = ("objects", "execmodel", "exceptions", "import")
"""Prose of the Python language reference, which every Python has."""


def log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    checkpoint = open_checkpoint(model)
    folder = next(iter(checkpoint.weight_files().values())).parent
    text = " ".join(" ".join(topics[name] for name in TOPICS).split())
    tokens = Tokenizer.from_checkpoint(checkpoint).encode_raw(text)[: TOKENS + 1]
    print("Weights  Perplexity  KL divergence  Same likeliest token")
    for code in (None, *quantized_formats()):
        origins = lower_model(checkpoint.config(), code).graph.origins
        actual = log_probabilities(run_reference(folder, tokens[:-1], origins=origins).logits)
        if code is None:
            plain = actual
        perplexity = np.exp(-actual[np.arange(len(actual)), tokens[1:]].mean())
        divergence = (np.exp(plain) * (plain - actual)).sum(axis=1).mean()
        agreement = (plain.argmax(axis=1) == actual.argmax(axis=1)).mean()
        print(f"{code or 'bf16':<7}  {perplexity:>10.2f}  {divergence:>13.4f}  {agreement:>20.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
