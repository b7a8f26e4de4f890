"""Many clients at once, some of which leave. Each gets its own answer, and every page comes back."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import mpkc
from tests.support.servers import mpkc_serve
from tests.support.user import build, toy

pytestmark = pytest.mark.slow

MARGIN = 0.2
"""In standard deviations of the logits. Batched and lone steps round differently, and so part at near-ties."""
TOPICS = ("owls", "tides", "bread", "Peru", "chess", "rust", "violins", "comets", "glass", "bees", "maps", "tea")


class Client(NamedTuple):
    prompt: list
    max_tokens: int
    leaves_after: int | None
    """A number of tokens."""


def plan_clients(tokenizer, count, longest_prompt, longest_answer):
    """Most prompts are short and a few long, so that checking them all stays cheap."""
    rng, clients = np.random.default_rng(0), []
    for number in range(count):
        words = rng.choice(TOPICS, 1 + int(longest_prompt * rng.random() ** 5))
        prompt = tokenizer.encode_chat([{"role": "user", "content": f"Write story {number}, about {' '.join(words)}"}])
        leaves_after = int(rng.integers(longest_answer // 2)) if number % 3 == 0 else None
        max_tokens = int(rng.integers(1, longest_answer)) if leaves_after is None else 4 * longest_answer
        clients.append(Client(prompt, max_tokens, leaves_after))
    return clients


def ask(server, client):
    tokens, text = [], ""
    extensions = {"ignore_eos": True, "return_token_ids": True, "repetition_penalty": 1}
    options = {"temperature": 0, "max_tokens": client.max_tokens, "extra_body": extensions}
    with server.complete(client.prompt, stream=True, **options) as stream:
        for chunk in stream if client.leaves_after != 0 else ():
            tokens += chunk.choices[0].token_ids
            text += chunk.choices[0].text
            if client.leaves_after and len(tokens) >= client.leaves_after:
                break
    return tokens, text


def shortfalls(engine, prompt, answer):
    """How far each token's logit is below the best one, when this prompt runs alone."""
    logits = engine.logits(prompt + answer[:-1], prefill=len(prompt) - 1)
    return (logits.max(axis=1) - logits[np.arange(len(answer)), answer]) / logits.std(axis=1)


def assert_serves_a_crowd(log, out, device, weights, kv_cache_tokens, **plan):
    flags = "--weights", weights, "--kv-cache-tokens", kv_cache_tokens
    with mpkc_serve(log, out, *flags, device=device) as process, mpkc.load(out, device, weights) as engine:
        clients, server = plan_clients(engine.tokenizer, **plan), process.warm_endpoint()
        with ThreadPoolExecutor(len(clients)) as pool:
            answers = list(pool.map(lambda client: ask(server, client), clients))
        server.await_idle()
        assert server.metric("kv_pages_used") == 0 and server.health() == (200, "ready")
        assert server.metric("requests_total", status="499") > 0
        counts = {name: server.metric(name) for name in ("kv_pages", "kv_pages_cached", "preemptions_total")}
        process.popen.terminate()
        assert process.popen.wait(20) == 0, process.log

        checked = []
        for client, (tokens, text) in zip(clients, answers, strict=True):
            if client.leaves_after is None:
                assert (len(tokens), text) == (client.max_tokens, engine.tokenizer.decode(tokens))
            checked += list(shortfalls(engine, client.prompt, tokens)) if tokens else []
        exact = np.mean(np.equal(checked, 0))
        print(f"{len(checked)} tokens, {exact:.1%} the best, the worst {max(checked):.3f} below it; {counts}")
        assert max(checked) <= MARGIN and exact > 0.9

        longest = max((tokens for tokens, _ in answers), key=len)
        assert (
            shortfalls(
                engine, engine.tokenizer.encode_chat([{"role": "user", "content": "What is 2+2?"}]), longest
            ).max()
            > MARGIN
        )


def test_a_crowd_on_the_emulator(tmp_path):
    model = toy(tmp_path / "model", max_position_embeddings=256)
    plan = {"count": 12, "longest_prompt": 24, "longest_answer": 10}
    assert_serves_a_crowd(tmp_path / "log", build(model, tmp_path / "out"), "cpu", model, 384, **plan)


@pytest.mark.gpu
@pytest.mark.hub
def test_a_crowd_on_smollm2(tmp_path):
    """MPKC_TEST_SMOLLM2_OUT may name an artifact that is built already, with `--max-batch 256`."""
    model = os.environ.get("MPKC_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    out = os.environ.get("MPKC_TEST_SMOLLM2_OUT") or mpkc.build(model, tmp_path / "out", max_batch=256)
    plan = {"count": 256, "longest_prompt": 800, "longest_answer": 100}
    assert_serves_a_crowd(tmp_path / "log", out, "cuda", model, 8192, **plan)
