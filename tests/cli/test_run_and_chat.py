"""What `run` and `chat` send to an engine, and what they print of its answers. The backend is the fake one."""

import io
import json
import re
import time

import pytest

from runtime_loader import Sampling, UsageError
from runtime_loader.answering.batch import Batch
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.text import Tokenizer
from tests.support.fake_backend import FakeBackend, expected_answer, fake_artifact, fake_engine
from tests.support.toy_tokenizers import byte_fallback, load, save
from tests.support.toys import END, END_ID, TURN
from tests.support.user import assert_refused, cli, edit_json, toy

CONTEXT = 200


class Commands:
    """Runs them on a toy's tokenizer, and records the requests that they submit."""

    def __init__(self, model, monkeypatch):
        self.model, self.tokenizer = model, Tokenizer.from_checkpoint(open_checkpoint(model))
        self.engine, self.requests, self._monkeypatch = None, [], monkeypatch
        monkeypatch.setattr("mpkc.cli.prompts.open_artifact", lambda out: fake_artifact(FakeBackend(), CONTEXT))
        monkeypatch.setattr("mpkc.api.load", self._load)

    def __call__(self, command, *flags, stdin=b"", terminal=False):
        stream = io.TextIOWrapper(io.BytesIO(stdin))
        stream.isatty = lambda: terminal
        self._monkeypatch.setattr("sys.stdin", stream)
        self.requests.clear()
        return cli(command, "out", "--weights", self.model, *flags)

    def results(self, *flags, **streams):
        outcome = self("run", "--json", "--max-new-tokens", 12, *flags, **streams)
        assert outcome.status == 0, outcome.err
        return [json.loads(line) for line in outcome.out.splitlines()]

    def encode(self, *turns, system=None):
        messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
        return self.tokenizer.encode_chat([{"role": "system", "content": system}] * bool(system) + messages)

    def reply(self, prompt_ids, count):
        return self.tokenizer.decode(expected_answer(prompt_ids, count))

    def _load(self, out, device, weights, devices, lora=None, comm=None, **options):
        self.engine = fake_engine(text=open_checkpoint(weights), max_seq_len=CONTEXT, **options)
        submit = self.engine.submit

        def record(prompt_ids, **request):
            self.requests.append((prompt_ids, request["sampling"]))
            return submit(prompt_ids, **request)

        self.engine.submit = record
        return self.engine


@pytest.fixture
def commands(tmp_path, monkeypatch):
    model = toy(tmp_path / "model")
    edit_json(model / "generation_config.json", eos_token_id=None)
    edit_json(model / "tokenizer_config.json", eos_token=None)
    return Commands(model, monkeypatch)


@pytest.mark.parametrize("stdin", [b"a\nb", b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n"])
def test_run_takes_a_system_message_and_standard_input(commands, stdin):
    (result,) = commands.results("--system", "Be brief", stdin=stdin)
    assert result["prompt_token_ids"] == commands.encode("a\nb", system="Be brief")
    assert result["text"] == commands.reply(result["prompt_token_ids"], 12)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("p.txt", "é one\ntwo\n".encode()),
        ("p.txt", "\r\n é one \r\n\r\ntwo".encode("utf-16")),
        ("p.jsonl", '"é one"\n\n{"prompt": "two"}\n'.encode("utf-8-sig")),
        ("p.JSON", json.dumps(["é one", {"prompt": "two"}], indent=2).encode()),
    ],
)
def test_a_file_of_prompts_is_one_batch_printed_in_order(commands, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    results = commands.results("--prompts-file", tmp_path / name)
    assert any(len(run.rows) == 2 for run in commands.engine.backend.runs)
    assert results == commands.results("--prompt", "é one") + commands.results("--prompt", "two")
    printed = commands("run", "--prompts-file", tmp_path / name, "--max-new-tokens", 12).out
    assert printed == "".join(result["text"] + "\n" for result in results)


@pytest.mark.parametrize(
    ("name", "data", "status", "phrase"),
    [
        ("p.txt", b"\n \n", 2, "no prompts"),
        ("p.txt", b"caf\xe9", 2, "UTF-8"),
        ("p.txt", b"a\n\n" + b"7" * CONTEXT, 1, "--max-seq-len"),
        ("p.txt", b"a\n\n" + b"7" * CONTEXT, 1, "line 3: The prompt has"),
        ("p.jsonl", b'"a"\nb\n', 2, "line 2"),
        pytest.param("p.json", b'"a"\n' + b"[" * 100_000, 2, "line 2", id="nested"),
        pytest.param("p.json", b"7" * 100_000, 2, "line 1", id="long number"),
        ("p.jsonl", b'"a"\n7\n', 2, "prompt 2"),
        ("p.jsonl", b'{"prompt": "a", "temperature": 1}', 2, "'temperature'"),
    ],
)
def test_a_bad_file_of_prompts_is_refused_before_loading(commands, tmp_path, name, data, status, phrase):
    (tmp_path / name).write_bytes(data)
    assert_refused(commands("run", "--prompts-file", tmp_path / name), status, name, phrase)
    assert commands.engine is None


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        ("run", ["--prompt", "standard input"]),
        ("run --prompt a --prompts-file FILE", ["--prompt and --prompts-file"]),
        ("run --prompt a --raw --system b", ["--raw", "--system"]),
        ("run --prompt a --raw --chat-template FILE", ["--raw", "--chat-template"]),
        ("run --prompt a --top-p 0.9", ["--top-p", "--temperature"]),
        ("run --prompt a --temperature 1 --min-p 2", ["--min-p", "0 to 1"]),
        ("run --prompt a --logprobs 2", ["--logprobs", "--json"]),
        ("run --prompt a --stop=", ["--stop", "empty"]),
        ("run --prompt a --max-batch 5", ["--max-batch", "built for 4"]),
        ("run --prompt a --prefill-chunk 0", ["--prefill-chunk"]),
        ("chat --top-k 5", ["--top-k", "--temperature"]),
        ("chat --chat-template absent", ["--chat-template", "absent"]),
        ("chat --chat-template-kwargs [1]", ["--chat-template-kwargs", "JSON object"]),
        pytest.param("chat --chat-template-kwargs " + "[" * 100_000, ["--chat-template-kwargs"], id="nested"),
        ('chat --chat-template-kwargs {"messages":[]}', ["messages"]),
    ],
)
def test_a_wrong_call_is_refused(commands, call, phrases):
    words = [commands.model / "config.json" if word == "FILE" else word for word in call.split()]
    assert_refused(commands(*words), 2, *phrases)


def test_every_sampling_flag_reaches_the_engine(commands):
    options = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 4, "logprobs": 2}
    options |= {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": -1}
    (result,) = commands.results("--prompt", "a", *(f"--{k.replace('_', '-')}={v}" for k, v in options.items()))
    assert commands.requests[0][1] == Sampling(**options)
    assert [entry["top_logprobs"][0][0] for entry in result["logprobs"]] == result["token_ids"]


def test_a_stop_string_ends_the_answer_before_it(commands):
    (whole,) = commands.results("--prompt", "a")
    stop = whole["text"][4:7]
    (cut,) = commands.results("--prompt", "a", "--stop", "never", f"--stop={stop}")
    assert (cut["text"], cut["finish_reason"]) == (whole["text"].split(stop)[0], "stop")
    assert cut["token_ids"] == whole["token_ids"][: len(cut["token_ids"])] != whole["token_ids"]


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_template_file_and_its_variables(commands, tmp_path, command):
    (tmp_path / "t.jinja").write_text(
        "{{ bos_token }}{{ mood }}:\n{{ messages[0].content }}", "utf-8-sig", newline="\r\n"
    )
    edit_json(commands.model / "tokenizer_config.json", chat_template=None)
    outcome = commands(command, "--system", "b", stdin=b"a")
    assert outcome.status and "--chat-template FILE" in outcome.err
    commands(command, "--chat-template", tmp_path / "t.jinja", "--chat-template-kwargs", '{"mood": "7"}', stdin=b"a")
    assert commands.requests[0][0] == commands.tokenizer.encode_raw("7:\na")


def test_chat_remembers_its_turns_and_prefills_only_what_is_new(commands):
    outcome = commands("chat", "--system", "s", "--max-new-tokens", 5, stdin=b"one\n\ntwo\n/clear\nthree")
    first = commands.encode("one", system="s")
    prompts = [first, commands.encode("one", commands.reply(first, 5), "two", system="s")]
    prompts.append(commands.encode("three", system="s"))
    assert [prompt for prompt, _ in commands.requests] == prompts
    assert outcome[:2] == (0, "".join(commands.reply(prompt, 5) + "\n" for prompt in prompts))
    backend = commands.engine.backend
    assert len(backend.sizes) == 1 and backend.runs[2].rows[0] < len(prompts[1]) - len(first) + backend.page_tokens


def test_chat_samples_as_the_checkpoint_says_and_run_does_not(commands):
    edit_json(commands.model / "generation_config.json", do_sample=True, temperature=0.6, top_p=0.9)
    for call, sampling in (
        (["chat", "--top-p", 0.5], Sampling(temperature=0.6, top_k=50, top_p=0.5)),
        (["chat", "--temperature", 0], Sampling(top_k=50, top_p=0.9)),
        (["run"], Sampling()),
    ):
        commands(*call, stdin=b"a")
        assert commands.requests[0][1] == sampling


@pytest.mark.parametrize(("terminal", "status", "answers"), [(False, 1, 1), (True, 0, 2)])
def test_a_full_context_is_explained(commands, terminal, status, answers):
    outcome = commands("chat", stdin=b"one\ntwo\n/clear\nthree\n", terminal=terminal)
    assert outcome.status == status
    assert outcome.err.count(f"The context is full at {CONTEXT} tokens") == answers
    assert "does not fit" in outcome.err and "--max-seq-len" in outcome.err


def test_ctrl_c_cancels_an_answer_and_the_chat_goes_on(commands, monkeypatch):
    follow, interrupted = Batch.follow, []

    def interrupt_the_first(batch, answer):
        if not interrupted:
            interrupted.append(answer)
            raise KeyboardInterrupt
        return follow(batch, answer)

    monkeypatch.setattr(Batch, "follow", interrupt_the_first)
    outcome = commands("chat", "--max-new-tokens", 50, stdin=b"one\ntwo\n")
    assert outcome[:2] == (0, "\n" + commands.reply(commands.encode("one", "", "two"), 50) + "\n")
    assert interrupted[0].finish_reason == "cancelled"


def say(monkeypatch, script):
    monkeypatch.setattr(FakeBackend, "choose", lambda self, context, row, generated: script[generated % len(script)])


def test_a_raw_answer_continues_its_prompt_and_a_chat_answer_starts_anew(commands, monkeypatch):
    save(commands.model, byte_fallback(), chat_template="{{ messages[0].content }}")
    say(monkeypatch, load(commands.model).encode_raw("a b</s>")[1:])
    assert commands("run", "--raw", "--prompt", "b").out == " a b\n"
    assert commands.results("--raw", "--prompt", "b")[0]["text"] == " a b"
    assert commands("run", "--prompt", "b").out == commands("chat", stdin=b"b").out == "a b\n"


@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize("source", ["flag", "stop_strings", "eos_token"])
def test_a_special_token_that_is_no_end_token_of_the_configs_can_end_an_answer(commands, monkeypatch, command, source):
    say(monkeypatch, commands.tokenizer.encode_raw(f"one{TURN}two")[1:])
    if source != "flag":
        file = "tokenizer_config.json" if source == "eos_token" else "generation_config.json"
        edit_json(commands.model / file, **{source: TURN})
    assert commands(command, *["--stop", TURN] * (source == "flag"), stdin=b"a")[:2] == (0, "one\n")


@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize(("flags", "count"), [([], 2), (["--allow-special-tokens"], 4)])
def test_only_the_template_makes_special_tokens(commands, command, flags, count):
    commands(command, "--system", END, "--max-new-tokens", 1, *flags, stdin=END.encode())
    assert commands.requests[0][0].count(END_ID) == count


def test_each_command_names_the_settings_that_it_does_not_apply(commands):
    edit_json(commands.model / "generation_config.json", do_sample=True, top_p=0.9, min_new_tokens=4, stop_strings="x")
    for call, names in (
        (["chat"], "min_new_tokens=4"),
        (["run"], "do_sample=True, top_p=0.9, min_new_tokens=4"),
        (["run", "--temperature", 1, "--top-p", 0.5], "min_new_tokens=4"),
    ):
        outcome = commands(*call, "--max-new-tokens", 1, stdin=b"a")
        assert outcome.status == 0 and outcome.err.count("not applied") == 1 and f"applied: {names}." in outcome.err


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_malformed_setting_is_refused_before_loading(commands, command):
    edit_json(commands.model / "generation_config.json", do_sample="false")
    assert_refused(commands(command, stdin=b"a"), 1, "do_sample", "generation_config.json")
    assert commands.engine is None


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_prompt_far_past_the_context_or_the_limit_of_a_pipe(commands, command, monkeypatch):
    assert_refused(commands(command, stdin=b"a " * 500_000), 1, f"more than {CONTEXT} tokens", "--max-seq-len")
    monkeypatch.setattr("mpkc.cli.prompt_files.MAX_PIPED_BYTES", 1 << 20)
    assert_refused(commands(command, stdin=bytes(10 << 20)), 1, "standard input", "1 MiB")


def test_a_seed_is_accepted_at_temperature_0_and_a_filter_is_refused_by_its_keyword(commands):
    assert commands.results("--prompt", "a", "--seed", 1)[0]["finish_reason"] == "length"
    with fake_engine() as engine:
        assert list(engine.generate([1], 3, seed=1)) == expected_answer([1], 3, Sampling(seed=1))
        with pytest.raises(UsageError, match=r"^top_k=5 has no effect at temperature=0,"):
            engine.generate([1], top_k=5)


@pytest.fixture
def constrained(commands):
    edit_json(commands.model / "generation_config.json", eos_token_id=END_ID)
    return commands


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_obeys_a_schema(constrained, tmp_path, encoding):
    (tmp_path / "s.json").write_text(json.dumps({"enum": [["é"], 7]}, ensure_ascii=False, indent=1), encoding)
    outcome = constrained("run", "--prompt", "a", "--json-schema", tmp_path / "s.json")
    assert json.loads(outcome.out) in (["é"], 7) and "cut off" not in outcome.err


def test_only_the_match_of_a_pattern_is_a_result(constrained, monkeypatch):
    edit_json(constrained.model / "tokenizer_config.json", chat_template="{{ messages[0].content }}<think>")
    say(monkeypatch, constrained.tokenizer.encode_raw(f"Hm</think>42{END}")[1:])
    assert constrained("run", "--prompt", "a").out == "Hm</think>42\n"
    outcome = constrained("run", "--prompt", "a", "--regex", r"\d\d")
    assert outcome.out == "42\n" and "Hm\n" in outcome.err
    (result,) = constrained.results("--prompt", "a", "--regex", r"\d\d", "--max-new-tokens", 20)
    assert (result["reasoning"], result["text"], result["finish_reason"]) == ("Hm", "42", "stop")
    assert "cut off" in constrained("run", "--prompt", "a", "--raw", "--regex", r"\d\d", "--max-new-tokens", 1).err


def test_run_picks_a_choice(constrained, tmp_path):
    (tmp_path / "p.txt").write_text("a\nb\nc\nd")
    outcome = constrained("run", "--prompts-file", tmp_path / "p.txt", "--choice", "a|é", "--choice", '"no"')
    assert len(answers := outcome.out.splitlines()) == 4 and set(answers) <= {"a|é", '"no"'}


@pytest.mark.parametrize(
    ("schema", "flags", "phrase"),
    [
        ("{", [], "s.json"),
        ("[]", [], "JSON object"),
        ('{"type": "tide"}', [], "tide"),
        ("{}", ["--regex", "a"], "--json-schema and --regex"),
        ("{}", ["--choice", "a"], "--choice contradicts"),
    ],
)
def test_a_bad_schema_is_refused_before_loading(constrained, tmp_path, schema, flags, phrase):
    (tmp_path / "s.json").write_text(schema)
    assert_refused(constrained("run", "--prompt", "a", "--json-schema", tmp_path / "s.json", *flags), 2, phrase)
    assert constrained.engine is None


def test_run_reports_its_speed(commands, monkeypatch):
    step = FakeBackend._step
    monkeypatch.setattr(FakeBackend, "_step", lambda *arguments: time.sleep(0.01) or step(*arguments))
    err = commands("run", "--prompt", "a", "--max-new-tokens", 11).err
    total, first, rate = map(float, re.search(r"11 tokens in (.*) s: .* (.*) s, then (.*) tokens/s", err).groups())
    assert first >= 0.01 and total >= 0.11 and 10 / rate == pytest.approx(total - first, rel=0.1)
