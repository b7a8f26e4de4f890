"""Lists mpkc's public surface, one promise a line. `python -m tests.release.surface` adds new ones to `surface.txt`.

What users reach through a command or a route is found by calling it, so the code behind it is free to move.
"""

import ast
import inspect
import json
import os
import re
import tempfile
import tomllib
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

import click
from prometheus_client.parser import text_string_to_metric_families

import mpkc
import runtime_loader
from mpkc.cli import cli as commands
from mpkc.measure.export import write_perfetto
from mpkc.measure.trace import TimedTask, Trace
from mpkc.pipeline.cache import default_cache_dir
from mpkc.pipeline.tuning import shipped_tunings
from mpkc.targets.target import _TargetFile, presets, target_names
from mpkc.torch_backend import Options as TorchOptions
from runtime_loader.answering.batch import ToolCall
from runtime_loader.answering.keywords import ChatKeywords, CompleteKeywords
from runtime_loader.server.anthropic.parameters import CountParameters, MessageParameters
from runtime_loader.server.lookups import DetokenizeParameters, TokenizeParameters
from runtime_loader.server.ollama.catalog import ShowParameters
from runtime_loader.server.ollama.parameters import GenerateParameters, OllamaChatParameters
from runtime_loader.server.parameters import ChatParameters, CompletionParameters
from runtime_loader.server.responses.parameters import ResponseParameters
from tests.support.scripted_engine import TOOL_TEMPLATE, scripted_engine
from tests.support.scripted_server import scripted_server
from tests.support.servers import HELLO
from tests.support.user import ROOT, cli, read_json, succeeds

STORED = Path(__file__).with_name("surface.txt")
ARTIFACT = ROOT / "tests" / "artifacts" / "v1" / "artifact"

_ENGINE = ("generate", "submit", "logits", "close", "__enter__", "__exit__")
_ENGINE += "tokenizer", "chat", "complete", "update_weights"
_GENERATION = ("__iter__", "__next__", "poll", "done", "cancel", "finish_reason", "cached_tokens")
_GENERATION += "steps", "drafted_tokens", "accepted_tokens", "prompt_scores"
_STREAM = ("__iter__", "__next__", "reply", "close", "__enter__", "__exit__")
_PRIVATE_KEYWORDS = {"Engine.submit": "grammar"}
_OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv") for side in ("", "r")]

_CALL = {"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
_TOOLS = [{"type": "function", "function": {"name": "tide"}}]
_VALUES = {
    "best_of": [1],
    "chat_template_kwargs": [{"enable_thinking": False}],
    "echo": [False],
    "frequency_penalty": [-2, 2],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "logprobs": [True, 20],
    "max_tokens": [None],
    "messages": [
        [{"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": "ann", "unknown": 1}],
        *([{"role": role, "content": "Hello"}] for role in ("system", "developer")),
        [{"role": "assistant", "content": None, "reasoning": "", "reasoning_content": "", "tool_calls": [_CALL]}],
        [{"role": "tool", "content": "High", "tool_call_id": "call_1"}],
    ],
    "metadata": [{"a": "b"}],
    "min_p": [0, 1],
    "modalities": [["text"]],
    "n": [1],
    "prediction": [{"type": "content", "content": "a"}],
    "presence_penalty": [-2, 2],
    "prompt": [[5, 6], ["Hello"], [[5, 6]]],
    "prompt_cache_key": ["a"],
    "prompt_cache_options": [{}],
    "prompt_cache_retention": ["24h"],
    "repetition_penalty": [0.01, 100],
    "response_format": [{"type": "text"}],
    "safety_identifier": ["a"],
    "seed": [-(2**63), 2**63 - 1],
    "service_tier": ["auto", "default", "flex"],
    "stop": ["a", ["a", "b"]],
    "store": [False, True],
    "stream_options": [{"include_usage": True, "include_obfuscation": False}],
    "suffix": [""],
    "temperature": [0, 100],
    "tool_choice": ["auto", "none"],
    "top_k": [-1, 0, 50],
    "top_p": [0, 1],
    "user": ["a"],
    "verbosity": ["medium"],
}
"""Values to try on both routes: the ends of ranges, each form of a parameter, and those that are only tolerated."""
_OTHER_ROUTES = {
    "/v1/responses": (ResponseParameters, {"input": "Hello", "stream": False}),
    "/v1/messages": (MessageParameters, {"messages": HELLO, "max_tokens": 1, "stream": False}),
    "/v1/messages/count_tokens": (CountParameters, {"messages": HELLO}),
    "/api/chat": (OllamaChatParameters, {"messages": HELLO, "stream": False}),
    "/api/generate": (GenerateParameters, {"prompt": "Hello", "stream": False}),
    "/api/show": (ShowParameters, {}),
    "/tokenize": (TokenizeParameters, {"prompt": "Hello", "return_token_strs": True}),
    "/detokenize": (DetokenizeParameters, {"tokens": [5]}),
}
"""Where a protocol has an official client, the server's tests check the replies against its types."""


def promises(scratch):
    parts = _python(), _packaging(), _flags(), _outputs(scratch), _server(scratch), _data_files()
    return list(dict.fromkeys(line for part in parts for line in part))


def broken(stored, current):
    """The stored promises that the current ones do not keep."""
    current = set(current)
    return [old for old in stored if old not in current and not any(_widens(new, old) for new in current)]


def read_stored():
    return [line for line in STORED.read_text().splitlines() if line and not line.startswith("#")]


def _widens(new, old):
    """Whether `new` is about the same signature, range or JSON key as `old`, and promises no less."""
    if old.startswith("def "):
        return new.startswith(old[: old.index("(") + 1]) and _takes_every_call(_parameters(new), _parameters(old))
    if (before := re.fullmatch(r"(.*) from (\S+) to (\S+)", old)) is None:
        # Without a range, a flag's value is checked further in, and the same check may move up to the flag.
        return new.startswith((f"{old} as ", f"{old} from "))
    after = re.fullmatch(rf"{re.escape(before[1])}(?: from (\S+) to (\S+))?", new)
    return after and float(after[1] or "-inf") <= float(before[2]) and float(before[3]) <= float(after[2] or "inf")


def _parameters(line):
    """Those that go by position, the names that go by keyword, whether it takes * and **, and each one's default."""
    given = ast.parse(f"def f{line[line.index('(') :]}: ...").body[0].args
    ordered = given.posonlyargs + given.args
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults + given.kw_defaults
    return (
        [x.arg for x in ordered],
        {x.arg for x in given.args + given.kwonlyargs},
        (given.vararg and len(ordered), given.kwarg),
        {
            x.arg: default and ast.unparse(default)
            for x, default in zip(ordered + given.kwonlyargs, defaults, strict=True)
        },
    )


def _takes_every_call(new, old):
    (order, keywords, (star, stars), defaults), (old_order, old_keywords, (old_star, old_stars), old_defaults) = (
        new,
        old,
    )
    return (
        order[: len(old_order)] == old_order
        and keywords >= old_keywords
        and old_star in (None, star)
        and bool(stars) >= bool(old_stars)
        and all(defaults[name] == default for name, default in old_defaults.items() if default)
        and all(name in old_defaults for name, default in defaults.items() if not default)
    )


def _python():
    for package in (mpkc, runtime_loader):
        for name in package.__all__:
            member, path = getattr(package, name), f"{package.__name__}.{name}"
            yield f"name {path}"
            if inspect.isclass(member) and issubclass(member, Exception):
                yield from (f"{path} is caught as {base.__name__}" for base in member.__mro__[1:-2])
            elif inspect.isfunction(member) or member in (mpkc.Graph, mpkc.Sampling):
                yield _signature(path, member)
    graph = mpkc.Graph(tuning=ARTIFACT.with_name("tuning.json"))
    manual = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "graphs.md").read_text()))))
    yield from _members("Graph", graph, [name for name in dir(graph) if name in manual])
    yield from _members("Graph.tuning", graph.tuning, ["save"])
    yield from _members("Value", graph.input("x", 8), ["shape", *_OPERATORS])
    yield from _members("Sampling", mpkc.Sampling(), inspect.signature(mpkc.Sampling).parameters)
    with mpkc.load_function(ARTIFACT.with_name("function"), device="cpu") as function:
        yield from _members("Function", function, ["__call__", "close", "__enter__", "__exit__"])
    with mpkc.load(ARTIFACT, "cpu") as engine:
        yield from _members("Engine", engine, _ENGINE)
        yield from _members("Generation", generation := engine.submit([5], max_new_tokens=1), _GENERATION)
        yield from _members("Choice", next(iter(generation)), ["token", "logprob", "top_logprobs"])
        yield from _members("Tokenizer", engine.tokenizer, ["encode", "decode"])
        yield from _members("Stream", stream := engine.complete([5], max_new_tokens=1, stream=True), _STREAM)
        yield from _members("Reply", stream.reply, [*(field.name for field in fields(mpkc.Reply)), "message"])
    yield from (f"member ToolCall.{field.name}" for field in fields(ToolCall))
    for method, keywords in (("chat", ChatKeywords), ("complete", CompleteKeywords)):
        yield from (f"Engine.{method} takes {name}" for name in keywords.__annotations__)
    yield from (f"torch.compile option {name}" for name in TorchOptions.__annotations__)


def _members(owner, instance, names):
    for name in (name for name in names if hasattr(instance, name)):
        is_named_method = inspect.ismethod(member := getattr(instance, name)) and not name.startswith("__")
        yield _signature(f"{owner}.{name}", member) if is_named_method else f"member {owner}.{name}"


def _signature(path, function):
    parameters = [
        x.replace(annotation=x.empty, default=getattr(function(), x.name) if function is mpkc.Sampling else x.default)
        for x in inspect.signature(function).parameters.values()
        if x.name != _PRIVATE_KEYWORDS.get(path)
    ]
    return f"def {path}{inspect.Signature(parameters)}".replace(repr(mpkc.Sampling()), "Sampling()")


def _packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"] if name != "dev")
    for group, entries in ({"console_scripts": project["scripts"]} | project["entry-points"]).items():
        yield from (f"entry point {group} {name}" for name in entries)


def _flags():
    for prefix, command in _commands("mpkc", commands):
        needed = (x.name.upper() if isinstance(x, click.Argument) else x.opts[-1] for x in command.params if x.required)
        yield " ".join([prefix, *needed])
        for parameter in command.params:
            for spelling in parameter.opts + parameter.secondary_opts:
                flag = spelling if isinstance(parameter, click.Option) else spelling.upper()
                yield from (f"{prefix} {flag} {fact}" for fact in _facts(parameter.to_info_dict()))


def _commands(prefix, command):
    yield prefix, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{prefix} {name}", subcommand)


def _facts(parameter):
    kind = parameter["type"]
    if parameter.get("is_flag"):
        yield "is a switch"
        return
    if kind["name"].startswith(("integer", "float")):
        low, high = kind.get("min"), kind.get("max")
        limits = f" from {'-inf' if low is None else low} to {'inf' if high is None else high}" if "min" in kind else ""
        yield f"takes {'an integer' if kind['name'].startswith('integer') else 'a number'}{limits}"
    else:
        yield from (f"takes {value}" for value in kind.get("choices", ["text"]))
    if isinstance(parameter["default"], str | int | float):
        yield f"defaults to {parameter['default']}"
    if parameter["multiple"]:
        yield "may be repeated"
    if parameter["envvar"]:
        yield f"defaults to ${parameter['envvar']}"


def _outputs(scratch):
    run = ("run", ARTIFACT, "--device", "cpu", "--prompt", "Hi", "--max-new-tokens", 1, "--json", "--logprobs", 1)
    yield from _keys("mpkc run --json", json.loads(succeeds(*run).out))
    yield from _keys("mpkc inspect --json", _promised_of(json.loads(succeeds("inspect", ARTIFACT, "--json").out)))
    bench = ("bench", ARTIFACT, "--device", "cpu", "--context", 2, "--new-tokens", 2, "--repeats", 1, "--json")
    yield from _keys("mpkc bench --json", json.loads(succeeds(*bench).out))
    span = TimedTask(sm=0, stage=0, iteration=0, start=0, stream_ready=1, inputs_ready=2, end=3, streamed_bytes=4)
    write_perfetto(Trace("toy", "a GPU", 7, 1e9, 1, ["up"], [0], [span]), scratch / "trace.json")
    yield from _keys("mpkc profile, in trace.json,", read_json(scratch / "trace.json"))

    yield f"exit status {cli('targets').status} after success"
    yield f"exit status {cli('inspect', scratch / 'absent').status} after a failure"
    yield f"exit status {cli('inspect', '--absent').status} after an unknown flag"
    yield f"exit status {cli('verify', ARTIFACT, '--no-logits', '--tokens', 1).status} after flags that contradict"
    with patch.object(commands.commands["targets"], "callback", side_effect=KeyboardInterrupt):
        yield f"exit status {cli('targets').status} after Ctrl-C"

    for variables in ({}, {"XDG_CACHE_HOME": "/x"}, {"XDG_CACHE_HOME": "/x", "MPKC_CACHE_DIR": "/y"}):
        with patch.dict(os.environ, variables, clear=True):
            yield f"the cache is {default_cache_dir()} with the variables {variables}"
    with patch.dict(os.environ, MPKC_DEBUG="1"):
        try:
            cli("inspect", scratch / "absent")
        except mpkc.MpkcError:
            yield "$MPKC_DEBUG gives a traceback"


def _promised_of(summary):
    """A target's kernels and states follow the compiler's design, so they are free to change."""
    targets = [{key: x for key, x in each.items() if key not in ("kernels", "states")} for each in summary["targets"]]
    return summary | {"targets": targets}


def _keys(source, value, path=""):
    """Each key's path and type. A null has none, as it may stand for a value that only a GPU gives."""
    if isinstance(value, list):
        for item in value:
            yield from _keys(source, item, f"{path}[]")
    elif isinstance(value, dict):
        are_tokens = path.endswith("logprobs.top_logprobs[]")
        for key, item in value.items():
            yield from _keys(source, item, f"{path}.{'TOKEN' if are_tokens else key}")
    elif value is None:
        yield f"{source} gives {path}"
    else:
        is_tag = path.endswith((".object", ".finish_reason", ".role", ".type", ".code", ".status", ".cat"))
        kind = {str: "a string", bool: "a boolean", int: "an integer", float: "a number"}[type(value)]
        yield f"{source} gives {path} as {json.dumps(value) if is_tag else kind}"


def _server(scratch):
    settings = {"api_key": "key", "chat_template": TOOL_TEMPLATE, "max_body_bytes": 2000}
    with scripted_server(scripted_engine(scratch / "model"), **settings) as server:

        def ask(method, path, body=None, key="key"):
            return server.request(method, path, body, {"Authorization": f"Bearer {key}"})

        def describe(source, reply):
            yield f"{source} answers {reply.status} as {reply.headers['content-type'].partition(';')[0]}"
            for event in re.findall(rb"^data: (.*)", reply.body, re.M) or [reply.body]:
                yield from [f"{source} ends with [DONE]"] if event == b"[DONE]" else _keys(source, json.loads(event))

        server.will_say('<think>Hm</think>See<tool_call>{"name": "tide", "arguments": {}}</tool_call>')
        chat = {"messages": HELLO, "tools": _TOOLS, "logprobs": True, "top_logprobs": 1}
        routes = {
            "/v1/chat/completions": (ChatParameters, {"messages": HELLO}, chat),
            "/v1/completions": (CompletionParameters, {"prompt": "Hello"}, {"prompt": "Hello", "logprobs": 1}),
        }
        for path, (model, least, most) in routes.items():
            most, stream = (
                most | {"return_token_ids": True},
                {"stream": True, "stream_options": {"include_usage": True}},
            )
            yield from describe(f"POST {path}", ask("POST", path, most))
            yield from describe(f"POST {path}", ask("POST", path, most | {"max_tokens": 1}))
            yield from describe(f"POST {path}, streamed,", ask("POST", path, most | stream))
            yield from (f"POST {path} takes {name}" for name in model.model_fields)
            for body in ({name: value} for name, values in _VALUES.items() for value in values):
                if ask("POST", path, least | {"max_completion_tokens": 1} | body).status == 200:
                    yield f"POST {path} takes {json.dumps(body)}"
        for path, (model, body) in _OTHER_ROUTES.items():
            yield from (f"POST {path} takes {name}" for name in model.model_fields)
            yield f"POST {path} answers {ask('POST', path, body).status}"
            if "stream" in body:
                yield f"POST {path}, streamed, answers {ask('POST', path, body | {'stream': True}).status}"
        for path in ("/tokenize", "/detokenize"):
            yield from describe(f"POST {path}", ask("POST", path, _OTHER_ROUTES[path][1]))
        for path in ("/v1/models", "/v1/models/fake", "/health", "/api/tags", "/api/ps", "/api/version"):
            yield from describe(f"GET {path}", ask("GET", path))
        for method, path in (("HEAD", "/health"), ("GET", "/health"), ("GET", "/metrics")):
            yield f"{method} {path} without a key answers {server.request(method, path).status}"
        yield from describe("a wrong key", ask("GET", "/v1/models", key="wrong"))
        refused = {
            "a body that is no JSON": "{",
            "a body that is too large": {"prompt": "a" * 2000},
            "a prompt past the context": {"prompt": "z" * 1500},
            "a bad value": {"prompt": "a", "top_p": 2},
            "another model": {"prompt": "a", "model": "other"},
        }
        for cause, body in refused.items():
            yield from describe(cause, ask("POST", "/v1/completions", body))
        for family in text_string_to_metric_families(ask("GET", "/metrics").body.decode()):
            samples = (sample for sample in family.samples if not sample.name.endswith("_created"))
            yield from (" ".join([family.type, sample.name, *sample.labels]) for sample in samples)


def _data_files():
    parts = [name if x.is_required() else f"{name}={x.default!r}" for name, x in _TargetFile.model_fields.items()]
    yield f"def a target file(*, {', '.join(parts)})"
    for kind, names in (("target", target_names()), ("preset", presets()), ("tuning", shipped_tunings())):
        yield from (f"{kind} {name}" for name in names)


def main():
    stored = read_stored()
    with tempfile.TemporaryDirectory() as scratch:
        new = [line for line in promises(Path(scratch)) if line not in stored]
    with STORED.open("a") as file:
        file.writelines(f"{line}\n" for line in new)
    print(f"Added {len(new)} promises to {STORED}")


if __name__ == "__main__":
    main()
