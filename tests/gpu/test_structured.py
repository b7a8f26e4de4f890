"""Structured output with real weights. jsonschema is the judge."""

import json
import os

import jsonschema
import pytest
import torch

import mpkc
from tests.support.devices import GPU
from tests.support.schemas import SCHEMAS

pytestmark = [pytest.mark.gpu, pytest.mark.hub]

SMOLLM2 = os.environ.get("MPKC_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def finished_answers(engine, count):
    """`count` sampled answers for each schema. Those that finish must be valid."""
    texts = []
    for request, schema in SCHEMAS.items():
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        conversations = [[{"role": "user", "content": request}]] * count
        for reply in engine.chat(conversations, json_schema=schema, temperature=1.0, max_new_tokens=300):
            if reply.finish_reason == "stop":
                validator.validate(json.loads(reply.text))
                texts.append(reply.text)
    return texts


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return mpkc.build(SMOLLM2, tmp_path_factory.mktemp("smollm2") / "out", draft="ngram")


@pytest.mark.parametrize(("speculate", "count"), [("never", 40), ("always", 2)])
def test_every_answer_that_finishes_fits_its_schema(built, speculate, count):
    with GPU.load(built, speculate=speculate) as engine:
        texts, stats = finished_answers(engine, count), engine.stats()
    print(f"{len(texts)} of {count * len(SCHEMAS)} answers finished, and {len(set(texts))} differ. {stats}")
    assert len(set(texts)) > count * len(SCHEMAS) / 2
    assert bool(stats.accepted_tokens_total) == (speculate == "always")


def test_other_work_on_the_gpu_does_not_fail_an_answer(built):
    """Such work waits for the kernel, and may hold a lock of the driver that the next mask's copy needs."""
    with GPU.load(built, speculate="never") as engine:
        question = {"prompt": "A long list of words:", "regex": "( [a-z]+,){2000}", "max_new_tokens": 600}
        expected, stream = engine.complete(**question).text, engine.complete(**question, stream=True)
        for number, _ in enumerate(stream):
            if number in (0, 3):
                torch.full((1 << 20,), number, device="cuda").float().erfinv().sort()[0].cpu()
                torch.cuda.empty_cache()
        assert stream.reply.text[:40] == expected[:40] and len(stream.reply.token_ids) == 600 and engine.fault is None
