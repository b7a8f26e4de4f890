"""Requests with grammars, stop tokens and scores, through crowds, preemption and lost steps."""

import json
import re

import jsonschema
import pytest

from runtime_loader import Sampling, UsageError
from runtime_loader.scheduling.backend import StepLost
from runtime_loader.scheduling.guide import Guide, allowed_tokens
from runtime_loader.text.grammar import MAX_GRAMMAR_CHARACTERS, choice_rule, json_rule, regex_rule
from tests.support.fake_backend import (
    PAGED,
    RECURRENT,
    VOCAB,
    FakeBackend,
    ask,
    at_step,
    expected_answer,
    fake_engine,
    prompt,
    tokens,
)
from tests.support.grammars import END, PATTERN, allowed_after, grammars_for, regex_grammar, text_of


def compiled(rule):
    return grammars_for(VOCAB).compile(f"start: {rule}")


def answer(grammar, seed=0, **options):
    with fake_engine(end_tokens=[END]) as engine:
        return text_of(VOCAB, tokens(engine.submit(prompt(5, seed), grammar=grammar, **options)))


@pytest.mark.parametrize(("count", "options"), [(3, {}), (24, {}), (24, {"kv_cache_tokens": 160})])
def test_a_request_gets_the_same_answer_and_scores_in_any_company(count, options):
    def submit(engine, n):
        grammar = regex_grammar(VOCAB) if n % 2 else None
        return engine.submit(prompt(30, n % 5), max_new_tokens=30, grammar=grammar, score_prompt=n % 3 == 0)

    with fake_engine(FakeBackend(max_spans=32), end_tokens=[END], **options) as engine:
        alone = [tokens(submit(engine, n)) for n in range(count)]
        with engine.exclusive(0):
            generations = [submit(engine, n) for n in range(count)]
        assert list(map(tokens, generations)) == alone
        assert bool(engine.stats().preemptions_total) == bool(options)
    assert all(re.fullmatch(PATTERN, text_of(VOCAB, own)) for own in alone[1::2])
    for n, generation in enumerate(generations):
        assert [choice.token for choice in generation.prompt_scores] == prompt(30, n % 5)[1:] * (n % 3 == 0)


@pytest.mark.parametrize("backend", [{}, {"max_spans": 1}, {"max_spans": 1, "rows": 1}, {"rows": 4}])
def test_a_cached_prompt_is_scored_all_the_same(backend):
    with fake_engine(FakeBackend(**backend)) as engine:
        ask(engine, prompt(21), 3)
        generation = engine.submit(prompt(21), max_new_tokens=3, score_prompt=True)
        assert tokens(generation) == expected_answer(prompt(21), 3)
        assert [(x.token, x.logprob) for x in generation.prompt_scores] == [(x, -0.5) for x in prompt(21)[1:]]


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("step", [1, 2, 5, 14])
def test_a_lost_step_is_computed_again(count, step):
    def lose():
        for _ in range(2):
            backend.interrupted()
        raise StepLost

    class Backend(FakeBackend):
        def run(self, spans, steps=1, **options):
            self.interrupted = options["interrupted"]
            return super().run(spans, steps, **options)

    with fake_engine(backend := Backend(PAGED, RECURRENT, max_spans=32)) as engine:
        at_step(backend, step, lose)
        with engine.exclusive(0):
            generations = [engine.submit(prompt(9, n), max_new_tokens=20) for n in range(count)]
        assert list(map(tokens, generations)) == [expected_answer(prompt(9, n), 20) for n in range(count)]
        assert engine.stats().preemptions_total == count


def test_a_stop_token_ends_an_answer_but_not_before_its_minimum():
    expected = expected_answer(prompt(5), 9)
    with fake_engine() as engine:
        assert tokens(engine.submit(prompt(5), stop_token_ids=[expected[3]], ignore_eos=True)) == expected[:4]
        sampling = Sampling(logit_bias={7: 100})
        assert tokens(engine.submit(prompt(5), stop_token_ids=[7], sampling=sampling, min_tokens=4))[3:] == [
            expected[3],
            7,
        ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_token_ids": [VOCAB]}, "token ids are 0 to 300"),
        ({"stop_token_ids": range(300)}, "limit is 256"),
        ({"sampling": Sampling(logit_bias={VOCAB: 1})}, "logit_bias has 301"),
        ({"min_tokens": 5, "max_new_tokens": 4}, "more than the answer may have"),
        ({"min_tokens": -1}, "at least 0"),
        ({"grammar": "start: /a/"}, "grammars.compile"),
    ],
)
def test_refusals(options, message):
    with fake_engine() as engine, pytest.raises(UsageError, match=message):
        engine.submit([1], **options)


@pytest.mark.parametrize("biases", [{1: 101}, {1: float("nan")}, {"1": 1}, {-1: 1}, [1], dict.fromkeys(range(1025), 1)])
def test_biases_are_checked(biases):
    with pytest.raises(UsageError, match="logit_bias"):
        Sampling(logit_bias=biases)


def test_answers_fit_their_schema():
    item = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 70}}, "required": ["n"]}
    schema = {"$defs": {"item": item | {"additionalProperties": False}}, "type": "array", "minItems": 1, "maxItems": 3}
    schema["items"] = {"anyOf": [{"$ref": "#/$defs/item"}, {"enum": ["é\n", None]}]}
    answers = {answer(compiled(json_rule(schema)), seed) for seed in range(10)}
    for text in answers:
        jsonschema.validate(json.loads(text), schema)
    assert len(answers) > 5


@pytest.mark.parametrize("text", ['a" | "b', "/\nother: /x/", "\\", "😀\x00\x7f\u2028", "</s>", "%json {}"])
def test_text_stays_text_in_a_grammar(text):
    assert answer(compiled(choice_rule([text]))) == text
    assert answer(compiled(regex_rule("".join(f"\\{x}" if x in "\\|{}" else x for x in text)))) == text


@pytest.mark.parametrize(
    ("make", "given", "message"),
    [
        (json_rule, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (json_rule, {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        (json_rule, {"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        (json_rule, {"$ref": "#/$defs/missing"}, "missing"),
        (json_rule, {"$ref": "#"}, "no text can begin it"),
        (json_rule, {"const": float("nan")}, "not JSON"),
        (json_rule, [], "must be an object"),
        (regex_rule, "a(", "unclosed group"),
        (regex_rule, "a\\", "backslash"),
        (regex_rule, "\ud800", "surrogate"),
        (choice_rule, [], "at least one"),
        (choice_rule, "yes", "a list"),
        (choice_rule, ["x" * MAX_GRAMMAR_CHARACTERS], "the limit is"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_a_grammar_that_cannot_be_honoured_is_refused(make, given, message):
    with pytest.raises(UsageError, match=message):
        compiled(make(given))


def test_a_grammar_that_fails_on_the_way_fails_its_request_alone():
    class Backend(FakeBackend):
        def choose(self, context, span, generated):
            if span.guide and generated == 2:
                span.guide.matcher.consume_token(END)
            return super().choose(context, span, generated)

    with fake_engine(Backend(), end_tokens=[END]) as engine:
        with pytest.raises(UsageError, match="could not be followed"):
            tokens(engine.submit([1], grammar=(grammar := regex_grammar(VOCAB))))
        assert engine.fault is None
    assert not regex_grammar(VOCAB).has_failed and regex_grammar(VOCAB) is not grammar


def test_a_guide_gives_back_tokens_that_a_round_had_too_many():
    grammar = regex_grammar(VOCAB)
    with fake_engine(end_tokens=[END]) as engine:
        output = tokens(engine.submit([1], grammar=grammar))
    (guide := Guide(grammar, 1)).take(output)
    assert (allowed_tokens(guide, [1, *output[:4]], [])[0, :VOCAB] == allowed_after(grammar, output[:4])).all()
