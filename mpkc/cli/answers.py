"""Prints answers, for `run` and `chat`."""

from collections.abc import Iterable, Sequence
from typing import Any

import click

from runtime_loader.answering import Piece
from runtime_loader.answering.batch import Answer


def show(pieces: Iterable[Piece]) -> None:
    """Prints an answer as it arrives. Reasoning that was set apart is no result, so it goes to stderr."""
    is_reasoning = False
    for piece in pieces:
        if piece.reasoning:
            click.secho(piece.reasoning, nl=False, err=True, dim=True)
            is_reasoning = True
        if is_reasoning and (piece.content or piece.finish_reason):
            click.echo(err=True)
            is_reasoning = False
        print(piece.content, end="", flush=True)


def describe(answer: Answer) -> dict[str, Any]:
    reply, generation = answer.reply(), answer.generation
    description: dict[str, Any] = {
        "text": reply.text,
        "prompt_token_ids": reply.prompt_token_ids,
        "token_ids": reply.token_ids,
        "finish_reason": reply.finish_reason,
        "steps": min(generation.steps, len(reply.token_ids)),  # It may have run on past a stop string.
    }
    if reply.reasoning:
        description["reasoning"] = reply.reasoning
    if generation.drafted_tokens:
        description["drafted_tokens"] = generation.drafted_tokens
        description["accepted_tokens"] = generation.accepted_tokens
    if reply.logprobs is not None:
        description["logprobs"] = [{"logprob": x.logprob, "top_logprobs": x.top_logprobs} for x in reply.logprobs]
    return description


def describe_speed(answers: Sequence[Answer], began_at: float) -> str:
    """The rate leaves out the wait for the first token, which is the prompt's time."""
    tokens = sum(len(piece.choices) for answer in answers for piece in answer.pieces)
    first, last = min(x.changed_at[0] for x in answers), max(x.changed_at[1] for x in answers)
    summary = f"{tokens} token{'s' * (tokens != 1)} in {last - began_at:.2f} s"
    if tokens == 1 or last == first:
        return summary
    return f"{summary}: the first after {first - began_at:.3f} s, then {(tokens - 1) / (last - first):.1f} tokens/s"
