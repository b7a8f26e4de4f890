"""`mpkc serve` on real artifacts, with the emulator."""

import json
import os
import socket
from importlib.util import find_spec

import openai
import pytest

import mpkc
from mpkc.cli.serve import serve
from runtime_loader.cuda.driver import find_gpus
from tests.support.servers import HOST, mpkc_serve, streamed_text
from tests.support.user import assert_refused, build, cli, finish, start_python, toy, toy_artifact


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return toy_artifact(tmp_path_factory.mktemp("served"))


def test_the_official_client_gets_the_engines_answers(out, tmp_path):
    (tmp_path / "template").write_text("{{ greeting }}{{ messages[-1].content }}")
    flags = "--api-key", "sesame", "--served-model-name", "toy", "--chat-template", tmp_path / "template"
    with mpkc_serve(tmp_path / "log", out, *flags, "--chat-template-kwargs", '{"greeting": "<|bos|>Oh, "}') as process:
        with mpkc.load(out, "cpu") as engine:
            tokens = list(engine.generate(engine.tokenizer.encode_raw("Oh, Hello"), 8))
            expected = engine.tokenizer.decode(tokens)
        server = process.warm_endpoint(api_key="sesame")
        assert [model.id for model in server.client.models.list()] == ["toy"]
        greedy = {"temperature": 0, "max_tokens": 8}
        assert server.chat(**greedy).choices[0].message.content == expected
        assert streamed_text(server.chat(stream=True, **greedy)) == expected
        (choice,) = server.complete("Oh, Hello", logprobs=1, **greedy).choices
        assert choice.text == expected
        assert choice.logprobs.token_logprobs == [max(top.values()) for top in choice.logprobs.top_logprobs]

        first, again, other = (server.complete(temperature=2, seed=seed, max_tokens=8) for seed in (1, 1, 2))
        assert first.choices == again.choices != other.choices
        with pytest.raises(openai.AuthenticationError):
            process.endpoint(api_key="other").chat()
        process.popen.terminate()
        assert process.popen.wait(20) == 0
        assert first.id in process.log and "Hello" not in process.log and "sesame" not in process.log


@pytest.mark.slow
def test_the_benchmark_runs_on_random_weights_with_no_tokenizer(tmp_path):
    out = build(toy(tmp_path / "model", tokenizer=False, max_position_embeddings=256), tmp_path / "out")
    outcome = finish(start_python("-m", "benchmarks.serving", out, "--device", "cpu", "--scale", 200))
    assert outcome.status == 0, outcome.err
    report = json.loads(outcome.out.splitlines()[-1])
    assert report["http_ms_per_token"] > 0 and len(report["latencies"]) == 4
    assert all(0 <= row["p50_ms"] <= row["p99_ms"] and row["what"] in outcome.out for row in report["latencies"])


@pytest.mark.skipif(bool(find_gpus()), reason="there is a GPU")
def test_it_does_not_fall_back_to_the_emulator(out):
    assert_refused(cli("serve", out, "--port", 0), 1, "no NVIDIA GPU", "--device cpu")


def test_a_port_in_use_is_named(out):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(cli("serve", out, "--device", "cpu", "--port", port), 1, f"port {port}", "--port")


def test_a_missing_extra_is_named(out, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == "uvicorn" else find_spec(name))
    assert_refused(cli("serve", out, "--device", "cpu", "--port", 0), 1, "uvicorn", "[serve]")


def test_an_empty_key_is_refused(out):
    assert_refused(cli("serve", out, "--device", "cpu", "--port", 0, "--api-key", ""), 2, "--api-key")


def test_a_folder_and_a_key_that_are_not_utf8(tmp_path):
    model = toy(tmp_path / "model").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    with mpkc_serve(tmp_path / "log", build(model, tmp_path / "out"), "--api-key", os.fsdecode(b"cl\xe9")) as process:
        server, key = process.warm_endpoint(), {"Authorization": b"Bearer cl\xe9"}
        (listed,) = server.request("GET", "/v1/models", headers=key).json()["data"]
        body = {"model": listed["id"], "prompt": "Hi", "max_tokens": 1}
        assert server.request("POST", "/v1/completions", body, key).json()["model"] == listed["id"] == "caf?"
        assert server.request("GET", "/v1/models", headers={"Authorization": "Bearer cl"}).status == 401


def test_origins_are_spelled_as_browsers_send_them_or_refused(out):
    given = "HTTPS://Chat.example:443/", "http://localhost:8080", "http://[::1]:80", "*"
    context = serve.make_context("serve", [str(out), *(f"--cors-origin={origin}" for origin in given)])
    assert context.params["cors_origins"] == ("https://chat.example", "http://localhost:8080", "http://[::1]", "*")
    for origin in ("chat.example", "https://chat.example/app", "https://*.example", "http://a,http://b", ""):
        assert_refused(cli("serve", out, "--device", "cpu", "--port", 0, "--cors-origin", origin), 2, "--cors-origin")
