"""The shipped examples: nginx in front of two replicas, and the Kubernetes manifest."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest
import yaml

from mpkc.cli.serve import serve
from tests.support.fake_backend import wait_until
from tests.support.servers import HOST, ROOT, Endpoint, mpkc_serve, streamed_text
from tests.support.user import build, toy

EXAMPLES = ROOT / "examples"


@contextmanager
def nginx(folder, replicas):
    """Runs the example with only its ports changed."""
    with socket.create_server((HOST, 0)) as unused:
        proxy = Endpoint(unused.getsockname()[1], replicas[0].model)
    configuration = (EXAMPLES / "nginx.conf").read_text()
    for shipped, endpoint in zip((8080, 8001, 8002), (proxy, *replicas), strict=True):
        assert configuration.count(f"{HOST}:{shipped}") == 1
        configuration = configuration.replace(f"{HOST}:{shipped}", f"{HOST}:{endpoint.port}")
    (folder / "nginx.conf").write_text(configuration)
    process = subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-g", "daemon off; master_process off;"])

    def is_up():
        assert process.poll() is None
        with suppress(ConnectionRefusedError):
            return proxy.health() == (200, "ready")

    try:
        wait_until(is_up)
        yield proxy
    finally:
        process.kill()
        process.wait()


class Conversation:
    def __init__(self, number):
        """A third each: plain, with the keys of a message in the other order, and named by a header."""
        self.messages = [{"role": "system", "content": "Hm"}, {"role": "user", "content": f'"{number}" \\'}]
        if number % 3 == 1:
            self.messages = [dict(reversed(message.items())) for message in self.messages]
        self.headers = {"X-Session-Id": str(number)} if number % 3 == 2 else {}

    def take_turn(self, proxy, replicas):
        """Gives the replica that answered."""
        before = [replica.metric("generated_tokens_total") for replica in replicas]
        answer = streamed_text(proxy.chat(self.messages, stream=True, max_tokens=1, extra_headers=self.headers))
        following = [{"role": "assistant", "content": answer}, {"role": "user", "content": f"{len(self.messages)}?"}]
        if self.headers:
            self.messages[1]["content"] += "!"
        self.messages += [{key: message[key] for key in self.messages[0]} for message in following]
        (served,) = (r for r, count in zip(replicas, before, strict=True) if r.metric("generated_tokens_total") > count)
        return served


@pytest.mark.skipif(not (shutil.which("nginx") or os.environ.get("CI")), reason="needs nginx")
@pytest.mark.slow
def test_nginx_keeps_a_conversation_on_one_replica_until_that_dies(tmp_path):
    out = build(toy(tmp_path / "model", max_position_embeddings=256), tmp_path / "out")
    with ExitStack() as stack:
        processes = [stack.enter_context(mpkc_serve(tmp_path / f"log{number}", out)) for number in range(2)]
        replicas = [process.warm_endpoint() for process in processes]
        proxy = stack.enter_context(nginx(tmp_path, replicas))

        # The hash takes in the ports, so it is chance how many conversations it takes to reach both replicas.
        homes = {}
        for number in range(40):
            conversation = Conversation(number)
            homes[conversation] = conversation.take_turn(proxy, replicas)
            if number >= 5 and len(set(homes.values())) == 2:
                break
        assert set(homes.values()) == set(replicas)
        for _ in range(2):
            assert {conversation: conversation.take_turn(proxy, replicas) for conversation in homes} == homes

        processes[0].popen.kill()
        processes[0].popen.wait()
        survivor = replicas[1]
        assert {conversation.take_turn(proxy, [survivor]) for conversation in homes} == {survivor}


def test_the_kubernetes_example_agrees_with_the_command():
    deployment, *_ = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["command"][:2] == ["mpkc", "serve"]
    options = serve.make_context("serve", container["command"][2:]).params
    assert container["ports"] == [{"name": "http", "containerPort": options["port"]}]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"] == {"path": "/health", "port": "http"}
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert pod["terminationGracePeriodSeconds"] > pause + options["drain_seconds"]
    assert {variable["name"] for variable in container["env"]} <= {option.envvar for option in serve.params}
