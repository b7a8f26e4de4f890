import pytest

from tests.support.scripted_engine import TOOL_TEMPLATE, scripted_engine
from tests.support.scripted_server import scripted_server

KEY = "sesame"
AGENT_TEMPLATE = TOOL_TEMPLATE + "{% if enable_thinking is false %}[quiet]{% endif %}{{ reasoning_effort }}"


@pytest.fixture(scope="package")
def _agent_server(tmp_path_factory):
    engine = scripted_engine(tmp_path_factory.mktemp("model"), special_tags=True)
    with scripted_server(engine, chat_template=AGENT_TEMPLATE, api_key=KEY) as server:
        yield server


@pytest.fixture
def agent_server(_agent_server):
    """A server with tools and a key. Its steps are slow enough that an answer comes in many pieces."""
    with _agent_server.paced():
        yield _agent_server


@pytest.fixture(scope="package")
def clients(_agent_server):
    from tests.support.clients import strict_clients

    with strict_clients(_agent_server, KEY) as clients:
        yield clients
