"""The acceptance and the speed of an artifact's drafter, with the real weights of a chat model.

    python -m benchmarks.speculation OUT edit|chat

Each answer is greedy, of up to 256 tokens, and runs alone. To edit is to correct the spelling of a passage of the
Python language reference, in which every tenth long word has two letters swapped.
"""

import re
import time
from itertools import count
from pydoc_data.topics import topics

import click

import mpkc
from runtime_loader.scheduling.speculation_policy import MODES

_NEW_TOKENS, _PASSAGE_WORDS = 256, 130
_TOPICS = "objects", "execmodel", "exceptions", "import", "naming", "truth", "assert", "global"
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "What should I see on a weekend in Lisbon?",
    "Explain how a hash table works.",
    "A train goes 180 km in 2.5 hours. What is its mean speed? Show your steps.",
    "Write an email that asks a colleague to move a meeting.",
    "Give me a recipe for lentil soup.",
)


def _misspelled(topic: str) -> str:
    passage, numbers = " ".join(topics[topic].split("\n\n", 1)[1].split()[:_PASSAGE_WORDS]), count()
    return re.sub(r"\b(\w\w)(\w)(\w)(\w\w+)", lambda x: x[0] if next(numbers) % 10 else x.expand(r"\1\3\2\4"), passage)


@click.command(help=__doc__)
@click.argument("out")
@click.argument("task", type=click.Choice(["edit", "chat"]))
def main(out: str, task: str) -> None:
    edits = [f"Repeat this text with its spelling mistakes corrected:\n\n{_misspelled(topic)}" for topic in _TOPICS]
    print("Speculate  Tokens  Tokens a step  Tokens/s  Answers as without")
    plain: list[list[int]] = []
    for mode in reversed(MODES):
        with mpkc.load(out, "cuda", speculate=mode, prefix_reuse=False) as engine:
            answers, steps, seconds = [], 0, 0.0
            list(engine.generate([0] * 512, _NEW_TOKENS, ignore_eos=True))  # It sizes the pools.
            for text in edits if task == "edit" else _QUESTIONS:
                prompt = engine.tokenizer.encode_chat([{"role": "user", "content": text}])
                generation = engine.submit(prompt, max_new_tokens=_NEW_TOKENS)
                first, start = next(generation), time.perf_counter()
                answers.append([choice.token for choice in (first, *generation)])
                seconds, steps = seconds + time.perf_counter() - start, steps + generation.steps - 1
        plain, tokens = plain or answers, sum(len(answer) - 1 for answer in answers)
        same = sum(map(list.__eq__, answers, plain))
        print(f"{mode:<9}  {tokens:>6}  {tokens / steps:>13.2f}  {tokens / seconds:>8.0f}  {same:>13} of {len(plain)}")


if __name__ == "__main__":
    main()
