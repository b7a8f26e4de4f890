"""A loaded artifact. The engine checks requests, its worker runs them, and the backend only launches."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self, Unpack, overload

import numpy as np

from runtime_loader.answering import Answerer, texts
from runtime_loader.answering.batch import Reply
from runtime_loader.answering.keywords import ChatKeywords, CompleteKeywords
from runtime_loader.answering.texts import Stream
from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import ModelInfo
from runtime_loader.errors import UsageError, option
from runtime_loader.scheduling import Generation, SchedulingOptions, Stats, Worker
from runtime_loader.scheduling.backend import Backend, Floats
from runtime_loader.scheduling.guide import Grammar
from runtime_loader.scheduling.loan import Loan
from runtime_loader.scheduling.sampling import MAX_BIASES, Sampling
from runtime_loader.scheduling.worker import optional_count
from runtime_loader.text import Tokenizer, end_token_ids
from runtime_loader.text.generation_config import GREEDY, GenerationConfig, with_options
from runtime_loader.text.grammar import Grammars
from runtime_loader.text.prompts import MAX_STOP_TOKENS, check_prompt, check_token_ids
from runtime_loader.text.template import Message
from runtime_loader.weights.sources import Weights
from runtime_loader.weights.update import NamedArrays, update_weights

_LOGITS_BYTES_PER_LAUNCH = 1 << 28


class Engine:
    """Made by `load`. Threads may share it. docs/python.md names its public members."""

    def __init__(self, artifact: Artifact, weights: Weights, backend: Backend, options: SchedulingOptions) -> None:
        self.artifact, self.weights, self.backend = artifact, weights, backend
        self._worker = Worker(backend, artifact.manifest, options)
        self.max_batch, self._prefill_chunk = self._worker.max_batch, options.prefill_chunk
        self.speculate = options.speculate if artifact.manifest.kernel.drafter else "never"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_checkpoint(self.weights.text)

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        return tuple(token for token in end_token_ids(self.weights.text) if 0 <= token < self.model.vocab_size)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.model.vocab_size, self.end_tokens)

    @cached_property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig(self.weights.text)

    @cached_property
    def default_sampling(self) -> Sampling:
        return self.generation_config.sampling()

    @property
    def fault(self) -> BaseException | None:
        """The last error of the backend that failed the requests in flight."""
        return self._worker.fault

    @overload
    def chat(
        self, messages: Sequence[Message], *, stream: Literal[False] = False, **keywords: Unpack[ChatKeywords]
    ) -> Reply: ...
    @overload
    def chat(
        self, messages: Sequence[Message], *, stream: Literal[True], **keywords: Unpack[ChatKeywords]
    ) -> Stream: ...
    @overload
    def chat(self, messages: Sequence[Sequence[Message]], **keywords: Unpack[ChatKeywords]) -> list[Reply]: ...
    def chat(self, messages: Any, *, stream: bool = False, **keywords: Any) -> Reply | list[Reply] | Stream:
        """The assistant's next turn, or a list of them for a list of conversations. It is greedy by default."""
        return texts.chat(self._answerer, messages, stream, keywords)

    @overload
    def complete(
        self, prompt: str | list[int], *, stream: Literal[False] = False, **keywords: Unpack[CompleteKeywords]
    ) -> Reply: ...
    @overload
    def complete(
        self, prompt: str | list[int], *, stream: Literal[True], **keywords: Unpack[CompleteKeywords]
    ) -> Stream: ...
    @overload
    def complete(self, prompt: list[str] | list[list[int]], **keywords: Unpack[CompleteKeywords]) -> list[Reply]: ...
    def complete(self, prompt: Any, *, stream: bool = False, **keywords: Any) -> Reply | list[Reply] | Stream:
        """Continues text or token ids, with no template. A list of prompts runs as a batch."""
        return texts.complete(self._answerer, prompt, stream, keywords)

    def generate(
        self,
        prompt: Iterable[int],
        max_new_tokens: int | None = None,
        temperature: float = 0,
        ignore_eos: bool = False,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int | None = None,
    ) -> Generator[int, None, None]:
        """Yields new tokens while the kernel runs, up to an end token, the limit or the context's end.

        Those that are live at once share a batch. Closing or dropping one cancels its request.
        """
        options = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "seed": seed,
        }
        sampling = with_options(GREEDY, options)
        tokens = _tokens_of(
            self.submit(prompt, max_new_tokens=max_new_tokens, sampling=sampling, ignore_eos=ignore_eos)
        )
        next(tokens)
        return tokens

    def submit(
        self,
        prompt_ids: Iterable[int],
        *,
        max_new_tokens: int | None = None,
        sampling: Sampling = GREEDY,
        ignore_eos: bool = False,
        notify: Callable[[], None] | None = None,
        stop_token_ids: Iterable[int] = (),
        min_tokens: int = 0,
        grammar: Grammar | None = None,
        score_prompt: bool = False,
    ) -> Generation:
        """Checks a request and queues it. `notify` runs on the scheduler's thread after each change: keep it short.

        `score_prompt` fills the generation's `prompt_scores`. A `grammar` ends its answer, whatever `ignore_eos` says.
        """
        self._require("generate")
        prompt = check_prompt(self.model, prompt_ids, new_tokens=1)
        max_new_tokens = optional_count("max_new_tokens", max_new_tokens)
        if not isinstance(sampling, Sampling):
            raise UsageError(f"sampling must be a Sampling, not {sampling!r}.")
        if notify is not None and not callable(notify):
            raise UsageError(f"notify must be a function without arguments, not {notify!r}.")
        if grammar is not None and not isinstance(grammar, Grammar):
            raise UsageError(f"grammar must come from `engine.grammars.compile`, not be {grammar!r}.")
        stops = check_token_ids(self.model, "stop_token_ids", stop_token_ids, MAX_STOP_TOKENS)
        check_token_ids(self.model, "logit_bias", sampling.logit_bias, MAX_BIASES)
        min_tokens = optional_count("min_tokens", min_tokens, least=0) or 0
        if max_new_tokens is not None and min_tokens > max_new_tokens:
            raise UsageError(f"{option('min_tokens')} is {min_tokens}, which is more than the answer may have.")
        if self.artifact.manifest.format_version == 1 and (
            grammar or sampling.logit_bias or min_tokens or score_prompt
        ):
            raise UsageError(
                "This artifact is of format 1, whose kernels have no structured output, logit biases, minimum length "
                "or scores of a prompt. Rebuild it with `mpkc build`."
            )
        if score_prompt and sampling.logprobs is None:
            sampling = replace(sampling, logprobs=0)
        # The commands and the server apply some of its keys, and have given their own warning by now.
        self.generation_config.warn_of_unapplied((), self.model.max_seq_len)
        if max_new_tokens is None:
            wanted = max(len(prompt), self._worker.cache.max_tokens)
        else:
            wanted = len(prompt) + max_new_tokens - 1
        positions = min(wanted, self.model.max_seq_len - 1)
        ends = tuple(dict.fromkeys([*(() if ignore_eos and not grammar else self.end_tokens), *stops]))
        return self._worker.submit(
            prompt,
            positions,
            sampling,
            ends,
            notify,
            min_tokens=min_tokens,
            grammar=grammar,
            scores_prompt=score_prompt,
        )

    def update_weights(self, named_arrays: NamedArrays) -> None:
        """Replaces some or all weights, named as in the checkpoint, and drops cached prefixes. All or nothing."""
        self._require("generate")
        update_weights(self.artifact, self.backend, named_arrays, self._worker.lend)

    def logits(self, token_ids: Iterable[int], *, prefill: int = 0) -> Floats:
        """The FP32 logits after each token but the first `prefill`, which are prefilled: [tokens, vocabulary]."""
        self._require("logits")
        tokens = check_prompt(self.model, token_ids, new_tokens=0)
        if not isinstance(prefill, int | np.integer) or not 0 <= prefill < len(tokens):
            raise UsageError(f"prefill must be from 0 to {len(tokens) - 1} for {len(tokens)} tokens, not {prefill!r}.")
        logits = np.empty((len(tokens) - prefill, self.model.vocab_size), np.float32)
        steps_per_run = max(1, _LOGITS_BYTES_PER_LAUNCH // logits[0].nbytes)
        with self.exclusive(len(tokens)) as loan:
            state = loan.sequence()
            list(loan.prefill(state, tokens, int(prefill)))
            for row, outcome in zip(logits, loan.score(state, tokens, steps_per_run), strict=True):
                row[:] = outcome.logits
        return logits

    @contextmanager
    def exclusive(self, tokens: int, sequences: int = 1, *, ahead: int = 0) -> Iterator[Loan]:
        """Lends the backend to this thread. Requests wait, and lose their cache.

        The pools have room for that many sequences, of `tokens` together if each is rounded up to whole pages. A run
        can add a chunk to them in all, or `ahead` positions to each.
        """
        cache = self._worker.cache
        cache.require_room(tokens)
        with self._worker.lend():
            cache.provide(tokens, sequences, ahead)
            yield Loan(self.backend, cache, self._prefill_chunk, self.artifact.manifest.kernel.drafter)

    def reserve_for_serving(self) -> None:
        """Fixes the pools: at `kv_cache_tokens`, else at a full batch of full contexts or 90% of free memory."""
        self._require("generate")
        with self._worker.lend():
            self._worker.cache.fix_for_serving()

    def stats(self) -> Stats:
        return self._worker.queue.stats()

    def close(self) -> None:
        """Fails the requests in flight, and frees the device's memory."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def model(self) -> ModelInfo:
        assert self.artifact.manifest.model is not None, "only a model has the capabilities that need one"
        return self.artifact.manifest.model

    @cached_property
    def _answerer(self) -> Answerer:
        return Answerer(self, self.tokenizer.for_prompts(self.model.max_seq_len, allow_special_tokens=False))

    def _require(self, capability: str) -> None:
        self._worker.require_open()
        self.artifact.require(capability)


def _tokens_of(generation: Generation) -> Generator[int, None, None]:
    """The first item is a dummy to be taken at once: closing a generator that has not started runs none of it."""
    try:
        yield -1
        for choice in generation:
            yield choice.token
    finally:
        generation.cancel()
