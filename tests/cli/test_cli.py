"""The command line's contract: exit statuses, which stream gets what, and the commands that read an artifact."""

import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

import mpkc
from runtime_loader.artifact.manifest import IR_FILES
from tests.support.toys import BOS_ID
from tests.support.user import (
    POSITIONS,
    ROOT,
    SMALL,
    answer,
    assert_refused,
    build,
    cli,
    edit_json,
    edit_tensors,
    finish,
    read_json,
    run,
    start_python,
    succeeds,
    toy,
    toy_artifact,
)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return toy_artifact(tmp_path_factory.mktemp("cli"))


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        ("build MODEL", ["--out"]),
        ("build MODEL -o NEW --config-only --bundle-weights", ["--config-only", "--bundle-weights"]),
        ("build MODEL -o NEW --no-cache --cache-dir NEW", ["--no-cache", "--cache-dir"]),
        ("build MODEL -o NEW --cache-dir NEW", ["--cache-dir", "-o"]),
        ("build MODEL -o NEW --target h200 --sms 133", ["--sms 133", "--target h200", "132"]),
        ("build MODEL -o NEW --sms 0", ["--sms 0"]),
        ("build MODEL -o NEW --target v100", ["v100", "h100, h100-pcie, h200"]),
        ("build MODEL -o NEW --max-seq-len 65", ["--max-seq-len 65", "64"]),
        ("build MODEL -o NEW --max-seq-len 0", ["--max-seq-len"]),
        ("build MODEL -o NEW --revision main", ["--revision", "folder"]),
        ("build MODEL -o NEW --gpus 9", ["--gpus", "1 to 8"]),
        ("build MODEL -o NEW --quantize int8", ["--quantize"]),
        ("build MODEL -o NEW --draft-tokens 3", ["--draft-tokens", "--draft"]),
        ("build MODEL -o NEW --draft ngram --draft-tokens 16", ["--draft-tokens", "1 to 15"]),
        ("build MODEL -o NEW --draft qwen3-0.6b", ["--draft qwen3-0.6b", "--config-only"]),
        ("run OUT --prompt a --speculate always", ["--speculate always", "--draft"]),
        ("build qwen3-8b -o NEW", ["preset", "--config-only"]),
        ("build qwen3-8b -o NEW --config-only --revision main", ["--revision", "preset"]),
        ("run OUT --prompt a --temperature nan", ["temperature", "nan"]),
        ("run OUT --prompt a --top-p 0.9", ["--top-p"]),
        ("run OUT --prompt a --max-new-tokens 0", ["--max-new-tokens"]),
        ("run OUT --prompt a --kv-cache-tokens 0", ["--kv-cache-tokens"]),
        ("run OUT --prompt a --devices 0,1", ["--devices", "--gpus 1"]),
        ("run OUT --prompt a --devices one", ["--devices"]),
        ("run OUT --prompt a --devices 0 --device cpu", ["--devices", "--device cpu"]),
        ("run OUT --prompt \udcff", ["UTF-8"]),
        ("inspect OUT --json --show graph", ["--json", "--show"]),
        ("verify OUT --no-logits --weights MODEL", ["--no-logits", "--weights"]),
        ("verify OUT --no-logits --tokens 8", ["--no-logits", "--tokens"]),
        ("verify OUT --weights random", ["--weights random", "--no-logits"]),
        ("bench OUT --device cpu --context 60 --new-tokens 8", ["--context 60", "--max-seq-len"]),
    ],
    ids=ascii,
)
def test_a_wrong_call_exits_with_2_and_writes_nothing(out, tmp_path, call, phrases):
    places = {"OUT": out, "MODEL": out.with_name("model"), "NEW": tmp_path / "new"}
    assert_refused(cli(*(places.get(word, word) for word in call.split())), 2, *phrases)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["inspect", "verify", "bench", "run --prompt a"])
@pytest.mark.parametrize("path", ["absent", ".", "~no-such-user/out", "loop"])
def test_a_folder_that_is_no_artifact_exits_with_1(tmp_path, monkeypatch, command, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    assert_refused(cli(*command.split(), path), 1, "is not an artifact", "mpkc build")


def test_a_bug_is_a_message_unless_debugging(out, monkeypatch):
    monkeypatch.setattr("mpkc.api.load", lambda **options: 1 / 0)
    monkeypatch.delenv("MPKC_DEBUG", raising=False)
    status, _, err = run(out)
    assert status == 1 and "ZeroDivisionError" in err and "MPKC_DEBUG=1" in err and "Traceback" not in err
    monkeypatch.setenv("MPKC_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        run(out)


def test_only_the_text_goes_to_stdout(out, tmp_path):
    built = succeeds("build", out.with_name("model"), "-o", tmp_path / "out", *SMALL)
    assert built.out == "" and "Built" in built.err
    streamed = run(out, "--max-new-tokens", 40)
    assert streamed.out == answer(out, "--max-new-tokens", 40)["text"] + "\n"
    assert "Weights: folder" in streamed.err and "KV cache: 64 tokens" in streamed.err


def test_json_holds_the_tokens_that_the_engine_generates(out):
    result = answer(out, "--raw", prompt="a 🙂 龘 é")
    with mpkc.load(out, "cpu") as engine:
        assert result == {
            "steps": 6,
            "prompt_token_ids": engine.tokenizer.encode_raw("a 🙂 龘 é"),
            "token_ids": list(engine.generate(result["prompt_token_ids"], 6)),
            "text": engine.tokenizer.decode(result["token_ids"]),
            "finish_reason": "length",
        }


def test_the_chat_template_applies_unless_raw_or_absent(out, tmp_path):
    chat, raw = answer(out)["prompt_token_ids"], answer(out, "--raw")["prompt_token_ids"]
    assert chat == answer(out, "--raw", prompt="<|turn|>user\nhello<|end|><|turn|>assistant\n")["prompt_token_ids"]
    assert chat.count(BOS_ID) == raw.count(BOS_ID) == 1 and len(raw) == 6

    edit_json(toy(tmp_path) / "tokenizer_config.json", chat_template=None)
    assert answer(out, "--weights", tmp_path)["prompt_token_ids"] == raw
    assert "the prompt is raw" in run(out, "--weights", tmp_path, "--max-new-tokens", 1).err


def test_chat_and_a_file_of_prompts_answer_as_single_runs_do(out, tmp_path, monkeypatch):
    flags = "--device", "cpu", "--max-new-tokens", 6
    singles = [answer(out, prompt=prompt) for prompt in ("hello", "why")]
    (tmp_path / "prompts.txt").write_text("hello\nwhy\n")
    batch = succeeds("run", out, *flags, "--prompts-file", tmp_path / "prompts.txt", "--json").out
    assert list(map(json.loads, batch.splitlines())) == singles
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"hello\n/clear\nwhy\n")))
    assert succeeds("chat", out, *flags).out == "".join(single["text"] + "\n" for single in singles)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_end_token_stops_and_is_left_out_of_the_text(out, tmp_path, file):
    tokens = answer(out)["token_ids"]
    assert len(set(tokens[:3])) == 3
    edit_json(toy(tmp_path / "model") / file, eos_token_id=[100_000, 0, tokens[2]])
    stopping = build(tmp_path / "model", tmp_path / "out")
    text = answer(out, "--max-new-tokens", 2)["text"]
    for limit in (3, 6):
        result = answer(stopping, "--max-new-tokens", limit)
        assert (result["token_ids"], result["text"], result["finish_reason"]) == (tokens[:3], text, "stop")
    assert run(stopping).out == text + "\n"


@pytest.mark.parametrize("limit", [(), ("--max-new-tokens", 10**30)], ids=["no limit", "a huge limit"])
@pytest.mark.parametrize("length", [55, 63])
def test_generation_ends_with_the_context(out, length, limit):
    result = json.loads(run(out, "--raw", "--json", *limit, prompt="7" * (length - 1)).out)
    assert (len(result["token_ids"]), result["finish_reason"]) == (POSITIONS - length, "length")


@pytest.mark.parametrize("length", [64, 65])
def test_a_prompt_with_no_room_is_refused_before_the_weights_load(out, length):
    outcome = run(out, "--raw", prompt="7" * (length - 1))
    assert_refused(outcome, 1, f"{length} tokens", "64 positions", "--max-seq-len")
    assert "Weights:" not in outcome.err


def test_an_empty_prompt_runs_only_if_it_has_a_token(out, tmp_path):
    assert answer(out, "--raw", prompt="")["prompt_token_ids"] == [BOS_ID]
    edit_json(toy(tmp_path) / "tokenizer.json", post_processor=None)
    assert_refused(run(out, "--raw", "--weights", tmp_path, prompt=""), 2, "no tokens")


def test_a_nan_weight_is_an_error(out, tmp_path):
    edit_tensors(toy(tmp_path), lambda tensors: tensors["model.norm.weight"].put(5, float("nan")))
    assert_refused(run(out, "--weights", tmp_path, "--json"), 1, "not finite", "NaN")


@pytest.mark.parametrize(("ending", "status"), [("Ctrl-C", 130), ("a closed pipe", 1)])
def test_a_run_that_is_cut_off_ends_without_a_traceback(tmp_path, ending, status):
    model = toy(tmp_path / "model", max_position_embeddings=100_000)
    (model / "generation_config.json").unlink()
    process = start_python("-m", "mpkc", "run", build(model, tmp_path / "out"), "--prompt", "hello")
    assert process.stdout.read(1)
    if ending == "Ctrl-C":
        process.send_signal(signal.SIGINT)
    else:
        process.stdout.close()
    outcome = finish(process)
    assert outcome.status == status and "Traceback" not in outcome.err and "Error" not in outcome.err


def test_a_terminal_without_unicode_gets_question_marks(out):
    arguments = "-m", "mpkc", "run", out, "--prompt", "hello", "--max-new-tokens", 6
    outcome = finish(start_python(*arguments, env={"PYTHONIOENCODING": "ascii"}))
    text = answer(out)["text"]
    assert not text.isascii()
    assert outcome[:2] == (0, text.encode("ascii", "replace").decode() + "\n")


def test_inspect_summarizes(out):
    summary = succeeds("inspect", out).out
    for fact in ("(llama), 301 tokens, 64 positions", "h100: sm_90a, 3 SMs", "0 bytes of stack", "lm_head"):
        assert fact in summary


def test_inspect_gives_the_manifests_facts_as_json(out):
    summary, manifest = json.loads(succeeds("inspect", out, "--json").out), read_json(out / "manifest.json")
    (target,) = summary["targets"]
    assert summary["model"] == {"name": "model", "model_type": "llama", "vocab_size": 301, "max_seq_len": POSITIONS}
    assert (summary["key"], summary["weights"]["source"]) == (manifest["key"], manifest["source"])
    assert (target["name"], target["sms"], target["cubin_bytes"]) == ("h100", 3, (out / "kernel.cubin").stat().st_size)
    assert [x["rows"] for x in target["kernels"]] == [x["rows"] for x in manifest["kernel"]["entry_points"]]


@pytest.mark.parametrize("command", ["", "run", "cache clear"])
def test_h_is_short_for_help(command):
    assert succeeds(*command.split(), "-h") == succeeds(*command.split(), "--help")


def test_a_terminal_sees_the_stages_of_compiling(out, quick_builds, tmp_path, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    build(out.with_name("model"), tmp_path / "out", sms=1, max_batch=1)
    assert "Compiling for h100: 1/2" in terminal.getvalue() and "2/2" in terminal.getvalue()


@pytest.mark.slow
def test_chat_on_a_terminal_edits_lines_and_recalls_them(out):
    """The keys are Left, Ctrl-A and Up."""
    pytest.importorskip("readline")
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "mpkc", "chat", out, "--device", "cpu", "--max-new-tokens", "6"]
    variables, screen = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "PYTHONIOENCODING": "utf-8"}, b""
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, cwd=ROOT, env=variables) as process:
        os.close(terminal)
        try:
            for turn, keys in enumerate([b"elo\x1b[Dl\x01h\r", b"/clear\r", b"\x1b[A\x1b[A\r", b"\x04"]):
                while len(re.findall(rb"(?:^|\n)(?:\x1b\S*?h)*> ", screen)) <= turn:
                    assert select.select([keyboard], [], [], 60)[0], screen
                    screen += os.read(keyboard, 1024)
                os.write(keyboard, keys)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(keyboard)
    assert screen.count(answer(out)["text"].replace("\n", "\r\n").encode()) == 2


@pytest.mark.parametrize("level", IR_FILES)
def test_inspect_prints_each_level(out, level):
    shown = succeeds("inspect", out, "--show", level).out
    assert shown == (out / IR_FILES[level]).read_text() != ""


def test_bench_on_the_cpu_gives_times_and_no_floor(out):
    call = "bench", out, "--device", "cpu", "--context", "4,9", "--new-tokens", 3, "--repeats", 1
    results = json.loads(succeeds(*call, "--json").out)["results"]
    assert [(result["context"], result["floor_ms"]) for result in results] == [(4, None), (9, None)]
    assert all(result["ms_per_token"] > 0 and result["first_token_ms"] > 0 for result in results)
    table = succeeds(*call).out
    assert "emulator" in table and "9+3" in table


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_verify_compares_logits_however_the_json_is_saved(tmp_path, encoding):
    model = toy(tmp_path / "model", shards=2)
    for path in model.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    report = succeeds("verify", build(model, tmp_path / "out"), "--device", "cpu", "--tokens", 24).out
    assert "agree with the manifest" in report and "no deadlock" in report
    assert "24 positions on the CPU emulator, matches" in report


def test_verify_fails_on_wrong_logits(out, monkeypatch):
    logits = mpkc.Engine.logits
    monkeypatch.setattr(mpkc.Engine, "logits", lambda *arguments: logits(*arguments) * 1.1)
    outcome = cli("verify", out, "--device", "cpu", "--tokens", 8)
    assert outcome.status == 1 and "does not match" in outcome.out and "Do not ship" in outcome.err
