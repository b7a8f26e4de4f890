"""Servers on loopback, in this process or another, and the official client for them."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fake_backend import wait_until
from tests.support.user import ROOT

HOST = "127.0.0.1"
HELLO = [{"role": "user", "content": "Hello"}]


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


class Endpoint:
    def __init__(self, port, model="fake", api_key="none"):
        self.port, self.model, self._api_key = port, model, api_key
        self.client = openai.OpenAI(
            base_url=f"http://{HOST}:{port}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(**{"model": self.model, "messages": messages} | options)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(**{"model": self.model, "prompt": prompt} | options)

    def send(self, method, path, body=None, headers=None):
        """Gives the connection, with the response unread."""
        connection = HTTPConnection(HOST, self.port, timeout=60)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def request(self, *arguments, **options):
        with closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            return Reply(response.status, dict(response.headers), response.read())

    def post(self, path, body):
        return self.request("POST", path, body, {"Authorization": f"Bearer {self._api_key}"})

    def health(self):
        reply = self.request("GET", "/health")
        return reply.status, reply.json()["status"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("GET", "/metrics").body.decode())
        values = {(s.name, *s.labels.items()): s.value for family in families for s in family.samples}
        return values.get((f"mpkc_{name}", *labels.items()), 0) if labels else values[(f"mpkc_{name}",)]

    def await_idle(self):
        gauges = ("requests_running", "requests_waiting", "kv_pages_used")
        wait_until(lambda: not any(map(self.metric, gauges)))


class Process:
    def __init__(self, log_path, arguments):
        self._log_path = log_path
        variables = {name: value for name, value in os.environ.items() if name != "MPKC_API_KEY"}
        with log_path.open("w") as log:
            command = [sys.executable, *map(str, arguments)]
            self.popen = subprocess.Popen(command, cwd=ROOT, env=variables, stderr=log)

    @property
    def log(self):
        return self._log_path.read_text()

    def await_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.popen.poll() is not None, seconds=120)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def endpoint(self, **options):
        """As soon as it listens."""
        return Endpoint(int(self.await_log(rf"Listening on http://{HOST}:(\d+)\n")[1]), **options)

    def warm_endpoint(self, **options):
        return self.endpoint(model=self.await_log(r"Serving '(.*)' at")[1], **options)


@contextmanager
def python_process(log_path, *arguments):
    process = Process(log_path, arguments)
    try:
        yield process
    finally:
        process.popen.kill()
        process.popen.wait()


def mpkc_serve(log_path, out, *flags, device="cpu"):
    return python_process(log_path, "-m", "mpkc", "serve", out, "--device", device, "--host", HOST, "--port", 0, *flags)


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
