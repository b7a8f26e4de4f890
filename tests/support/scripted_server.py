"""The real server in this process, around an engine from `scripted_engine`."""

import time
from contextlib import contextmanager
from unittest.mock import patch

from runtime_loader.server import Settings
from runtime_loader.server.lifecycle import warm_up
from runtime_loader.server.listener import listening
from runtime_loader.server.service import Service
from tests.support.servers import HOST, Endpoint
from tests.support.toys import END_ID


class ScriptedServer(Endpoint):
    def __init__(self, port, service, engine, **options):
        super().__init__(port, **options)
        self.service, self.engine, self.backend = service, engine, engine.backend

    def will_say(self, text, end=True):
        self.backend.script = self.engine.tokenizer.encode_raw(text)[1:] + [END_ID] * end
        return self.backend.script

    def last_prompt(self):
        return b"".join(map(self.engine.tokenizer.token_bytes, self.backend.prompt)).decode()

    @contextmanager
    def paced(self):
        with patch.object(self.backend, "before_step", lambda: time.sleep(0.0005) or self.backend.may_step.wait(20)):
            yield

    @contextmanager
    def held(self):
        self.backend.may_step.clear()
        try:
            yield
        finally:
            self.backend.may_step.set()


@contextmanager
def scripted_server(engine, **settings):
    service = Service(Settings(host=HOST, port=0, **settings))
    with listening(service) as url, engine:
        service.open(warm_up(engine, service.settings))
        server = ScriptedServer(int(url.rpartition(":")[2]), service, engine, api_key=settings.get("api_key", "none"))
        with server.client:
            yield server
