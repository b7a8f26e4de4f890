"""`mpkc serve` in a process with caps on memory and CPU time, and a stream from it whose gaps are measured.

As a program, `python -m tests.support.abused_server FOLDER FLAG...` is that server. Its backend costs nothing at any
length.
"""

import re
import resource
import sys
import threading
import time
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from runtime_loader.scheduling.backend import Choice, Outcome
from tests.support.fake_backend import FakeBackend, fake_artifact, wait_until
from tests.support.scripted_engine import TOOL_TEMPLATE, ScriptedBackend, scripted_engine
from tests.support.servers import HOST, python_process

CONTEXT = 1 << 18
MAX_GAP_SECONDS = 0.5
MAX_GROWTH_MIB = 600
_CAP_MIB, _CAP_CPU_SECONDS = 1500, 200


class InstantBackend(ScriptedBackend):
    """Says `x` 100 times a second, or as fast as it can while a row asks for log-probabilities."""

    def __init__(self):
        super().__init__()
        self.max_spans, self.page_tokens, self.rows = 16, 256, 8192

    def resize_states(self, units):
        pass

    def run(self, spans, steps, interrupted):
        (token,) = self.script
        choices = [
            Choice(token, -0.5, tuple((token + rank, -0.5 - rank) for rank in range(span.sampling.logprobs or 0)))
            for span in spans
        ]
        for _ in range(steps):
            if all(span.rows == 1 and not span.sampling.logprobs for span in spans):
                time.sleep(0.01)
            yield [Outcome(span.rows, (choice,) * span.outputs) for span, choice in zip(spans, choices, strict=True)]
            if interrupted():
                return


class AbusedServer:
    def __init__(self, process):
        self.process, self.endpoint, self._pid = process, process.warm_endpoint(), process.popen.pid
        self._idle_mib = self._mib("VmRSS")
        resource.prlimit(self._pid, resource.RLIMIT_DATA, ((self._mib("VmData") + _CAP_MIB) << 20,) * 2)
        resource.prlimit(self._pid, resource.RLIMIT_CPU, (_CAP_CPU_SECONDS,) * 2)

    def cpu_seconds(self):
        user, system = Path(f"/proc/{self._pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / 100

    @contextmanager
    def unharmed(self):
        """A gap counts as far as the server was busy in it: on a loaded machine it also waits for a core."""
        moments, may_end = [], threading.Event()

        def read(response):
            while not may_end.is_set() and response.fp.read1(1 << 20):
                moments.append((time.monotonic(), self.cpu_seconds()))

        with closing(self.endpoint.send("POST", "/v1/completions", {"prompt": "Hi", "stream": True})) as connection:
            reader = threading.Thread(target=read, args=(connection.getresponse(),))
            reader.start()
            try:
                wait_until(lambda: moments)
                yield
                seen = len(moments)
                wait_until(lambda: len(moments) > seen + 1)
            finally:
                may_end.set()
                reader.join()
        gaps = [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(moments)]
        busy, peak = max(map(min, gaps)), self._mib("VmHWM")
        print(f"worst gap {max(gaps)[0]:.2f} s, {busy:.2f} s of it busy; peak {peak} MiB, idle {self._idle_mib} MiB")
        assert busy < MAX_GAP_SECONDS and peak - self._idle_mib < MAX_GROWTH_MIB
        assert self.endpoint.chat(max_tokens=1).choices[0].message.content == "x"
        assert "Traceback" not in self.process.log and max(map(len, self.process.log.splitlines())) < 300

    def _mib(self, name):
        return int(re.search(rf"{name}:\s*(\d+) kB", Path(f"/proc/{self._pid}/status").read_text())[1]) >> 10


@contextmanager
def abused_server(folder, *flags):
    (folder / "template").write_text(TOOL_TEMPLATE + "{% for message in messages %}{{ end }}{% endfor %}")
    arguments = "-m", "tests.support.abused_server", folder / "model", "--chat-template", folder / "template", *flags
    with python_process(folder / "log", *arguments) as process:
        yield AbusedServer(process)


def _main(folder, flags):
    from mpkc.cli import main

    engine = scripted_engine(folder, max_seq_len=CONTEXT, backend=InstantBackend(), prefill_chunk=8192)
    engine.backend.script = engine.tokenizer.encode_raw("x")[1:]
    with (
        patch("mpkc.api.load", lambda **options: engine),
        patch("mpkc.cli.serve.open_artifact", lambda _: fake_artifact(FakeBackend(), 1)),
    ):
        main(["serve", "scripted", "--host", HOST, "--port", "0", *flags])


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2:])
