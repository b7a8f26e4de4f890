"""Checkpoints that hold a family's chat template and tags, over a vocabulary of bytes.

The templates are the published ones, which the trl package holds. Those of the few families that it lacks are short
ones that write calls as the published ones do.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import PreTrainedTokenizerFast

from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.markup import Markup, Parts
from runtime_loader.text import AnswerText
from runtime_loader.text.grammar import Grammars
from tests.support.toy_tokenizers import byte_level, load, save

QUESTION = [{"role": "user", "content": "When is high water?"}]
THINKING = {"enable_thinking": True}


def from_trl(name):
    """The package is not imported, which would take seconds."""
    return distribution("trl").locate_file(f"trl/{name}").read_text(encoding="utf-8")


def tool(name, properties, required=(), **fields):
    described = {key: {"description": "An argument."} | schema for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters} | fields}


TIDE = tool(
    "tide",
    {
        "days": {"type": "integer"},
        "depths": {"type": "array", "items": {"type": "number"}},
        "exact": {"type": "boolean"},
        "note": {"type": "string"},
        "place": {"type": "object", "properties": {"port": {"type": "string"}, "quay": {"type": "integer"}}},
        "postcode": {"type": "string"},
    },
    required=["postcode"],
)
TOOLS = [TIDE, tool("now", {})]
ARGUMENTS = {
    "days": 3,
    "depths": [1.5, -2],
    "exact": True,
    "note": 'Say "é" <b> {a: 1}, 🦉\n  twice',
    "place": {"port": "Brest", "quay": 4},
    "postcode": "29200",
}

_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
_OWN = "{{ tools | tojson }}" + _TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_EACH = "{% for f in m.tool_calls | map(attribute='function') %}"
_LISTED = _EACH + "{{ f | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}"


def own_template(calls):
    """`calls` is the Jinja that writes those of the message `m`."""
    return _OWN.replace("CALLS", "{% if m.tool_calls %}" + calls + "{% endif %}")


_OWN_TEMPLATES = {
    "minimax_m2": own_template(
        "<minimax:tool_call>\n" + _EACH + '<invoke name="{{ f.name }}">\n{% for key, value in f.arguments.items() %}'
        '<parameter name="{{ key }}">{{ value if value is string else value | tojson }}</parameter>\n{% endfor %}'
        "</invoke>\n{% endfor %}</minimax:tool_call>"
    )
    .replace(
        "{{ m.content }}",
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}",
    )
    .replace("assistant\n", "assistant\n<think>\n"),
    "nemotron_h": own_template(f"<TOOLCALL>[{_LISTED}]</TOOLCALL>"),
    "granite3": "To use a tool, write <|tool_call|> and a list.\n" + own_template(""),
}


@dataclass(frozen=True)
class Family:
    template: str
    ends: str
    """The end tokens. This and the next two are lists of words."""
    special: str = ""
    added: str = ""
    """Tokens that are not special."""
    reasons: bool = False
    calls_a_turn: int = 2
    has_text_arguments: bool = False
    response_template: dict | None = None

    def __str__(self):
        return self.template

    @cached_property
    def source(self):
        if "{" in self.template:
            return self.template
        return _OWN_TEMPLATES.get(self.template) or from_trl(f"chat_templates/{self.template}.jinja")

    def backend(self):
        return byte_level()

    @cached_property
    def _loaded(self):
        backend = self.backend()
        backend.add_special_tokens([*self.ends.split(), *self.special.split()])
        backend.add_tokens(self.added.split())
        own = {"response_template": self.response_template} if self.response_template else {}
        with TemporaryDirectory() as folder:
            save(Path(folder), backend, chat_template=self.source, eos_token=self.ends.split()[0], **own)
            tokenizer = load(folder)
            markup = Markup.of(tokenizer, open_checkpoint(folder))
        return tokenizer, markup, backend

    @property
    def tokenizer(self):
        return self._loaded[0]

    @property
    def markup(self):
        return self._loaded[1]

    @cached_property
    def oracle(self):
        names = {"bos_token": "<s>", "eos_token": self.ends.split()[0]}
        return PreTrainedTokenizerFast(tokenizer_object=self._loaded[2], chat_template=self.source, **names)

    @cached_property
    def end_tokens(self):
        return self.encode("".join(self.ends.split()))

    @cached_property
    def grammars(self):
        return Grammars(self.tokenizer, len(self.tokenizer.vocabulary()), self.end_tokens)

    @cached_property
    def prompt(self):
        return self.tokenizer.render_chat(QUESTION, tools=TOOLS, **THINKING)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render(self, messages, **options):
        return self.oracle.apply_chat_template(messages, TOOLS, tokenize=False, **THINKING | options)

    def message(self, calls=(), content="", ids=None):
        """An answer as the template takes it. Each call is a name and its arguments."""
        message = {"role": "assistant", "content": content}
        if self.reasons:
            message |= {"reasoning_content": self.thought, "thinking": self.thought}
        for (name, arguments), call_id in zip(calls, ids or ["abcdefgh0", "abcdefgh1"], strict=False):
            spelled = json.dumps(arguments, ensure_ascii=False) if self.has_text_arguments else arguments
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": spelled}}
            message.setdefault("tool_calls", []).append(call)
        return message

    @property
    def thought(self):
        return "A < b.\n\nSo." if self.reasons else ""

    def written(self, message):
        """What the model writes for this message: the text between the prompt and an end token."""
        prompt, whole = self.render(QUESTION, add_generation_prompt=True), self.render([*QUESTION, message])
        answer = whole.partition(QUESTION[0]["content"])[2]
        opening = prompt.partition(QUESTION[0]["content"])[2]
        assert answer.startswith(opening)
        answer = answer.removeprefix(opening)
        for end in self.ends.split():
            answer = answer.partition(end)[0]
        return answer

    def shown(self, tokens):
        """Each token's text, as the parser gets it."""
        text = AnswerText(self.tokenizer, [], self.end_tokens, shown_tags=self.markup.tags)
        return [*map(text.push, tokens), text.finish()]

    def read(self, chunks, tools=TOOLS, prompt=None, one_call=False, is_cut_off=False):
        parser, parts = self.markup.parser(self.prompt if prompt is None else prompt, tools, one_call), Parts()
        for chunk in chunks:
            parts.extend(parser.push(chunk))
        parts.extend(parser.finish("", is_cut_off))
        assert [call.index for call in parts.calls] == list(range(parser.calls))
        return parts

    def parse(self, text, **options):
        """The reasoning, the content and the calls, which are the same wherever the text is cut."""
        chunks = self.shown(self.encode(text))
        text = "".join(chunks)
        splits = [chunks, text, [text], *([text[:cut], text[cut:]] for cut in range(1, len(text)))]
        results = {summary(self.read(split, **options)) for split in splits}
        assert len(results) == 1
        reasoning, content, calls = results.pop()
        return reasoning, content, [(name, decoded(arguments)) for name, arguments in calls]


def summary(parts):
    return parts.reasoning, parts.content, tuple((call.name, call.arguments) for call in parts.calls)


def decoded(arguments):
    """Arguments that are not JSON stay text."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


_CHATML = {"ends": "<|im_end|>", "special": "<|im_start|>"}
_QWEN = _CHATML | {"added": "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"}
_MISTRAL = "[INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
_GEMMA = {
    "ends": "<turn|> <|tool_response>",
    "special": '<|turn> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|> <|"|> <|channel> <channel|>',
}
_GLM = {
    "ends": "<|user|> <|observation|>",
    "special": "[gMASK] <sop> <|system|> <|assistant|>",
    "added": _QWEN["added"] + " <arg_key> </arg_key> <arg_value> </arg_value>",
}
_LFM = _CHATML | {"special": "<|im_start|> <|tool_call_start|> <|tool_call_end|>"}


def _deepseek(*names):
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return " ".join(f"<{bar}{name.replace(' ', '▁')}{bar}>" for name in names)


_DEEPSEEK = {
    "ends": _deepseek("end of sentence"),
    "added": _deepseek(
        *("User", "Assistant", "tool sep"),
        *(f"tool {kind} {side}" for kind in ("call", "calls", "output", "outputs") for side in ("begin", "end")),
    ),
    "has_text_arguments": True,
}

HERMES = Family("qwen3", **_QWEN, reasons=True)
QWEN_CODER = Family("qwen3_coder", **_QWEN)
QWEN_3_5 = Family("qwen3_5_think", **_QWEN, reasons=True)
LLAMA = Family(
    "llama3_1", "<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>", calls_a_turn=1
)
MISTRAL_LIST = Family("mistral_7b_v0_3", "</s>", _MISTRAL)
MISTRAL = Family("mistral_medium_3_5", "</s>", _MISTRAL + " [ARGS] [CALL_ID] [THINK] [/THINK]", reasons=True)
GEMMA = Family("gemma4_v10", **_GEMMA, reasons=True)
GLM = Family("glm4_7", **_GLM, reasons=True)
MINIMAX = Family(
    "minimax_m2", **_CHATML, added="<think> </think> <minimax:tool_call> </minimax:tool_call>", reasons=True
)
GPT_OSS = Family(
    "gptoss",
    "<|return|> <|call|>",
    "<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
    reasons=True,
    calls_a_turn=1,
)
LFM = Family("lfm2_2_5_v5", **_LFM, reasons=True)
OLMO = Family("olmo3_instruct", **_CHATML, added="<function_calls> </function_calls>")
DEEPSEEK = Family("deepseekv3_v5", **_DEEPSEEK)
NEMOTRON = Family("nemotron_h", **_CHATML)
FORMATS = [
    *(HERMES, QWEN_CODER, QWEN_3_5, LLAMA, MISTRAL_LIST, MISTRAL, GEMMA, GLM, MINIMAX, GPT_OSS, LFM, OLMO, DEEPSEEK),
    *(NEMOTRON, Family("deepseekv3_v4", **_DEEPSEEK)),
]
"""One family for each format that a template writes."""
FAMILIES = [
    *FORMATS,
    Family("qwen2_5", **_CHATML, added="<tool_call> </tool_call>"),
    Family("qwen3_thinking_2507", **_QWEN, reasons=True),
    Family("qwen3_vl", **_QWEN),
    Family("qwen3_6", **_QWEN, reasons=True),
    Family("nemotron_3_nano", **_QWEN, reasons=True),
    Family("llama3_2", LLAMA.ends, LLAMA.special, calls_a_turn=1),
    Family("mistral_nemo", "</s>", _MISTRAL),
    Family("gemma4", **_GEMMA),
    Family("glm4moe", **_GLM, reasons=True),
]

SMOLLM3 = Family("smollm3", **_QWEN)
GRANITE = Family("granite3", "<|im_end|>", "<|im_start|> <|tool_call|>")
OLD_LFM = Family("lfm2", **_LFM)
"""These three have templates that leave calls out."""
