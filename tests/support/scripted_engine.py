"""The real engine over a backend that says what a test tells it to.

As a program, `python -m tests.support.scripted_engine FOLDER DRAIN_SECONDS` serves it, steered by files in FOLDER: it
loads once `load` exists, its steps wait while `hold` exists, and they fail once `fault` exists.
"""

import json
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

import tokenizers

from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.errors import KernelError
from runtime_loader.text.control_tokens import TAGS
from tests.support.fake_backend import VOCAB, FakeBackend, fake_artifact, fake_engine, wait_until
from tests.support.servers import HOST
from tests.support.toys import END_ID, write_toy

POSITIONS = 1024
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"
    "<|turn|>assistant\n{% if open_thinking %}<think>\n{% endif %}"
)


def said_call(name="weather", **arguments):
    """A tool call as the scripted model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


class ScriptedBackend(FakeBackend):
    def __init__(self):
        super().__init__(vocab=VOCAB + len(TAGS), max_spans=2, page_tokens=16)
        self.script, self.prompt, self.sampling = [END_ID], None, None
        self.may_step = threading.Event()
        self.may_step.set()
        self.before_step = lambda: self.may_step.wait(20)

    def choose(self, context, span, generated):
        """The script's last token repeats for ever. `generated` is negative where a prompt is scored."""
        if generated == 0:
            self.prompt, self.sampling = context, span.sampling
        return self.script[min(max(generated, 0), len(self.script) - 1)]


def scripted_engine(folder, special_tags=False, generation_config=None, max_seq_len=POSITIONS, backend=None, **options):
    write_toy(folder, "llama", tokenizer=True)
    if special_tags:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(TAGS))
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END_ID} | (generation_config or {})))
    engine = fake_engine(backend or ScriptedBackend(), text=open_checkpoint(folder), max_seq_len=max_seq_len, **options)
    engine.artifact.manifest.files["tokenizer.json"] = None
    return engine


def _main(folder, drain_seconds):
    from mpkc.cli import main

    def before_step():
        time.sleep(0.002)
        wait_until(lambda: not (folder / "hold").exists())
        if (folder / "fault").exists():
            raise KernelError("SM 3 gave up waiting.")

    def load(**options):
        wait_until((folder / "load").exists)
        engine = scripted_engine(folder / "model", max_seq_len=20_000)
        engine.backend.script, engine.backend.before_step = engine.tokenizer.encode_raw("x")[1:], before_step
        return engine

    with patch("mpkc.api.load", load), patch("mpkc.cli.serve.open_artifact", lambda _: fake_artifact(FakeBackend(), 1)):
        main(["serve", "scripted", "--host", HOST, "--port", "0", "--drain-seconds", drain_seconds])


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2])
