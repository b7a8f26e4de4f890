import pytest

from runtime_loader.checkpoint import open_checkpoint
from tests.support.fake_backend import FakeBackend, fake_engine
from tests.support.user import edit_json, toy

CONTEXT = 1024
TEMPLATE = (
    "{% for tool in tools or [] %}<tool_call>{{ tool | tojson }}</tool_call>\n{% endfor %}"
    "{% if reasoning_effort %}{{ reasoning_effort }} {{ enable_thinking }}{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = toy(tmp_path_factory.mktemp("answering"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture
def engine(model):
    with fake_engine(FakeBackend(), text=open_checkpoint(model), max_seq_len=CONTEXT) as engine:
        yield engine


@pytest.fixture
def say(engine):
    """Makes the model write this text, over and over."""

    def say(text):
        script = engine.tokenizer.encode(text, add_special_tokens=False)
        engine.backend.choose = lambda context, span, generated: script[generated % len(script)]
        return script

    return say
