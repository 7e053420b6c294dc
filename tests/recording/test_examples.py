import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import redis

import ledger
from tests.conftest import unavailable
from tests.recording.test_queue import until
from tests.services import NotInstalledError, Service, find_program, free_port

EXAMPLE = Path(__file__).parents[2] / "docs/examples/fastapi_celery"


class Redis(Service):
    def prepare(self):
        # Debian's program is a link to another, which acts by the name that it is given.
        self.options = {"executable": find_program("redis-server")}
        self.command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, decode_responses=True)
        self.start()

    def is_ready(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


@pytest.fixture
def broker():
    try:
        with Redis() as started:
            yield started
    except NotInstalledError as error:
        unavailable(str(error))


@contextmanager
def serving(environment, *words):
    with subprocess.Popen([sys.executable, "-m", *words], cwd=EXAMPLE, env=os.environ | environment) as process:
        try:
            yield
        finally:
            process.terminate()


def test_a_conversation_id_travels_from_fastapi_to_a_celery_worker(book, broker):
    port, environment = free_port(), {"REDIS_URL": broker.url, "NODELEDGER_URL": book.url}
    words = {f"c{number}": number for number in range(1, 17)}

    def is_listening():
        with suppress(httpx.TransportError):
            return client.get("/openapi.json")

    def post(name):
        client.post(f"/conversations/{name}", params={"message": f"{name} " * words[name]}).raise_for_status()

    worker = ("celery", "-A", "worker", "worker", "--pool=prefork", "-c2", "--without-mingle", "--without-gossip")
    with (
        serving(environment, *worker),
        serving(environment, "uvicorn", "web:app", "--host", "127.0.0.1", "--port", str(port)),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        until(is_listening)
        with ThreadPoolExecutor(8) as users:
            list(users.map(post, words))
        until(lambda: broker.client.hlen("tokens") == len(words))
    assert broker.client.hgetall("tokens") == {name: str(count) for name, count in words.items()}
    for name in words:
        nodes = {node.name: node for node in book.nodes(baggage={"conversation_id": name})}
        assert {node.action["arguments"]["message"] for node in nodes.values()} == {f"{name} " * words[name]}
        assert (nodes["ask_model"].caller, nodes["reply"].caller) == (nodes["reply"].id, nodes["dispatch"].id)
        assert len({node.task_id for node in nodes.values()}) == 1
    assert book.verify().ok


def test_the_demo_tells_the_whole_story_and_can_be_told_again(any_book, cli):
    first, second = cli("demo"), cli("demo", "--json")
    assert (first.exit_code, second.exit_code) == (0, 0), first.output
    assert "3 calls come from the record" in first.stdout and "Caught: event" in first.stdout
    assert "[masked:key:" in first.stdout and "[masked:email:" in first.stdout
    titles = [scene["title"] for scene in json.loads(second.stdout)]
    assert titles == ["Crash", "Resume", "Mask", "Fork", "Why", "Merge", "Blame", "Verify", "Tamper", "Next"]
    with ledger.open(any_book.url) as led:
        assert [task.task_id for task in led.tasks()] == ["demo", "demo-2"]
        trace = led.trace("demo")
        assert {line.agent for line in trace.blame_file(trace.get_current_node(), "stats.py")} == {"fixer", "writer"}
    assert any_book.verify().ok
