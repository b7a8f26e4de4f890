"""A loaded engine as the server presents it: a name, and the way from a question to its answer."""

import logging
import time
from contextlib import suppress

from runtime_loader.answering import Answerer, Question
from runtime_loader.engine import Engine
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.server import Settings
from runtime_loader.server.errors import ApiError, Json, printable
from runtime_loader.text import Tokenizer
from runtime_loader.text.files import TOKENIZER
from runtime_loader.text.generation_config import SAMPLING_KEYS, STOP_STRINGS

logger = logging.getLogger("mpkc")

HELLO = [{"role": "user", "content": "Hello"}]
COUNTED_TOKENS = 1 << 18
"""How far text is tokenized for a client that only counts it, if the context is shorter."""


class ServedModel:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        info = engine.artifact.manifest.model
        assert info is not None, "only a model can generate"
        self.engine, self.info = engine, info
        self.name = printable(settings.served_model_name or info.name)
        self.tagged_name = _with_tag(self.name)
        self.created = int(time.time())
        self.places = engine.max_batch + settings.max_queue
        """How many answers may be in the batch and the queue."""
        self.tokenizer = tokenizer = _choose_tokenizer(engine, info.max_seq_len, settings)
        self.answerer = Answerer(engine, tokenizer)
        self.max_counted = max(info.max_seq_len, COUNTED_TOKENS)
        counting = tokenizer and tokenizer.for_prompts(self.max_counted, settings.allow_special_tokens)
        self._counter = Answerer(engine, counting)
        engine.generation_config.warn_of_unapplied((*SAMPLING_KEYS, STOP_STRINGS), info.max_seq_len)

    def warm_up(self) -> None:
        """Builds what the first chat and the first grammar need. That holds the GIL, and would stall every stream."""
        for question in (Question(messages=HELLO), Question(prompt=[0], regex="a")):
            with suppress(MpkcError):  # Only the requests that need it are refused.
                self.answerer.prepare(question)

    def describe(self) -> Json:
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "mpkc",
            "max_model_len": self.info.max_seq_len,
        }

    @property
    def created_at(self) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.created))

    def require_name(self, name: str | None) -> None:
        """Clients that list the model by Ollama's route may ask for it, with its tag, on any other."""
        if name and _with_tag(name) != self.tagged_name:
            message = f"The model `{name}` does not exist here. This server has `{self.name}`."
            raise ApiError(404, message, param="model", code="model_not_found")

    def tokenize(self, question: Question, add_special_tokens: bool = True) -> list[int]:
        """Goes on past the context: agents count a history to learn how much of it they must drop."""
        tokenizer = self._counter.tokenizer
        if tokenizer and isinstance(question.prompt, str) and not add_special_tokens:
            return tokenizer.encode(question.prompt, add_special_tokens=False)
        return self._counter.encode(question)

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        if self.tokenizer is None:
            return "".join(map(self.token_text, tokens))
        return self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token) if self.tokenizer else f"<{token}>".encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")


def _with_tag(name: str) -> str:
    return name if ":" in name else f"{name}:latest"


def _choose_tokenizer(engine: Engine, max_seq_len: int, settings: Settings) -> Tokenizer | None:
    if engine.weights.tensors is None and TOKENIZER not in engine.artifact.manifest.files:
        if settings.chat_template is not None:
            raise UsageError("--chat-template needs a tokenizer, and --weights random brings none. Drop one of them.")
        logger.info("There is no tokenizer: prompts must be token ids, and the output is token ids.")
        return None
    tokenizer = engine.tokenizer.for_prompts(max_seq_len, settings.allow_special_tokens)
    tokenizer = tokenizer.with_template_variables(settings.chat_template_kwargs)
    if settings.chat_template is None:
        return tokenizer
    tokenizer = tokenizer.with_chat_template(settings.chat_template)
    # A broken template is to stop the server now, and not to be blamed on every client later.
    tokenizer.render_chat(HELLO)
    return tokenizer
