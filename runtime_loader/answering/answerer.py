"""Prepares questions for an engine: a prompt, a grammar, and the way to read the answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from runtime_loader.answering.constraints import check_limits, check_tool_choice, content_field, content_rule
from runtime_loader.answering.prompter import Prompt, Prompter
from runtime_loader.answering.question import Question, Refusal, blaming
from runtime_loader.answering.reader import Reader
from runtime_loader.scheduling import Generation
from runtime_loader.scheduling.guide import Grammar
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.text import AnswerText, Tokenizer

if TYPE_CHECKING:
    from runtime_loader.engine import Engine


@dataclass(frozen=True)
class Prepared:
    """A question after all its slow work. It may be submitted and read any number of times."""

    prompt_ids: list[int]
    sampling: Sampling
    reader: Callable[[], Reader]
    _submit: Callable[..., Generation]

    def submit(self, notify: Callable[[], None] | None = None, sampling: Sampling | None = None) -> Generation:
        """The engine still refuses a request that its KV cache could never hold."""
        return self._submit(self.prompt_ids, notify=notify, sampling=sampling or self.sampling)


class Answerer:
    """Threads may share it. Without a tokenizer, prompts are token ids, and the text of token 7 is `<7>`."""

    def __init__(self, engine: "Engine", tokenizer: Tokenizer | None) -> None:
        self.engine, self.tokenizer = engine, tokenizer
        self._prompter = Prompter(engine.model, engine.weights.text, tokenizer)
        self._own_stops = engine.generation_config.stop_strings()

    def encode(self, question: Question) -> list[int]:
        """The prompt's tokens, which may be more than the context holds."""
        return self._prompter.encode(question).token_ids

    def prepare(self, question: Question) -> Prepared:
        check_limits(question, self.engine.model)
        check_tool_choice(question)
        rule = content_rule(question)
        prompt = self._prompter.prompt(question)
        if (grammar := self._grammar(question, prompt, rule)) is not None:
            question = replace(question, ignore_eos=False)  # A grammar ends with an end token.
        submit = partial(
            self.engine.submit,
            max_new_tokens=question.max_new_tokens,
            min_tokens=question.min_tokens,
            ignore_eos=question.ignore_eos,
            stop_token_ids=question.stop_token_ids,
            grammar=grammar,
            score_prompt=question.score_prompt,
        )
        # What a client sent may be large, and the answer outlives it.
        rest = replace(question, messages=None, prompt=None, template_kwargs={}, json_schema=None, choices=None)
        return Prepared(prompt.token_ids, question.sampling, partial(self._reader, rest, prompt), submit)

    def _grammar(self, question: Question, prompt: Prompt, rule: str | None) -> Grammar | None:
        if prompt.chat is None:
            return None if rule is None else self._compile(f"start: {rule}", content_field(question))
        try:
            with blaming("tools"):
                source = self._prompter.markup.grammar(
                    prompt.chat,
                    content=rule,
                    tools=question.offered_tools,
                    tool_choice=question.tool_choice,
                    one_call=not question.parallel_tool_calls,
                )
            field = "tools" if question.offered_tools or rule is None else content_field(question)
            return None if source is None else self._compile(source, field)
        except Refusal:
            if rule is not None and question.offered_tools:  # The fault may be the content's, and not the tools'.
                self._compile(f"start: {rule}", content_field(question))
            raise

    def _compile(self, source: str, field: str) -> Grammar:
        if self.tokenizer is None:
            raise Refusal("The model has no tokenizer, so its text can't be constrained.", field, "unsupported_value")
        with blaming(field):
            return self.engine.grammars.compile(source)

    def _reader(self, question: Question, prompt: Prompt) -> Reader:
        end_tokens, own_stops = ((), ()) if question.ignore_eos else (self.engine.end_tokens, self._own_stops)
        parser, shown_tags = None, set[str]()
        if prompt.chat is not None and not question.keep_markup:
            markup = self._prompter.markup
            parser = markup.parser(prompt.chat, question.offered_tools, not question.parallel_tool_calls)
            shown_tags.update(markup.tags)
        if self.tokenizer and not question.skip_special_tokens:
            shown_tags.update(self.tokenizer.special_names.values())
        text = AnswerText(
            self.tokenizer,
            [*question.stop, *own_stops],
            {*end_tokens, *question.stop_token_ids},
            after=prompt.token_ids if prompt.chat is None or question.continue_final_message else (),
            shown_tags=shown_tags,
            min_tokens=question.min_tokens,
        )
        return Reader(text, parser)
