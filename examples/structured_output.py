"""Streams an answer, labels a batch of texts, and fills a pydantic model. The argument is a model or an artifact."""

import sys
from typing import Literal

from pydantic import BaseModel

import mpkc


class Order(BaseModel, extra="forbid"):
    drink: Literal["coffee", "tea", "juice"]
    size: Literal["small", "large"]


def ask(text):
    return [{"role": "user", "content": text}]


with mpkc.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    for piece in engine.chat(ask("What is the capital of France?"), max_new_tokens=32, stream=True):
        print(piece, end="", flush=True)
    print()

    things = ["salmon", "tulip"]
    replies = engine.chat([ask(f"Is a {x} an animal or a plant?") for x in things], choices=["animal", "plant"])
    for thing, reply in zip(things, replies, strict=True):
        print(f"{thing}: {reply.text}")

    reply = engine.chat(ask("Give the drink and size of this order as JSON: a large tea, please."), json_schema=Order)
    print(repr(Order.model_validate_json(reply.text)))
