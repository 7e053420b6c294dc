"""Spans made queryable a second over OTLP/HTTP, beside Phoenix.

Phoenix needs an environment of its own. Name its interpreter in BENCH_PHOENIX, or it is left out:

    uv venv /tmp/phoenix && uv pip install -p /tmp/phoenix arize-phoenix 'opentelemetry-sdk<1.46'
    BENCH_PHOENIX=/tmp/phoenix/bin/python python -m benchmarks otlp

It listens on every interface, so the comparison runs in a network namespace that has only loopback. That takes
Linux, `unshare` and `ip`.
"""

import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from blake3 import blake3
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.harness import Row, scratch, text

BATCH = 512  # The most that the stock exporter sends at once.
SPANS_IN_A_TRACE = 16
WARM_UP = 32
TIMEOUT = 240


def _attributes(values: dict[str, str]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {"string_value": value}} for key, value in values.items()]


def _span(number: int) -> dict[str, Any]:
    """A tool call with 1 KiB in and 1 KiB out. The last span of each trace is the parent of the others."""
    root = number | SPANS_IN_A_TRACE - 1
    started = time.time_ns()
    values = {"openinference.span.kind": "TOOL", "input.value": text(2 * number), "output.value": text(2 * number + 1)}
    return {
        "trace_id": blake3(b"trace %d" % root).digest(16),
        "span_id": blake3(b"%d" % number).digest(8),
        "parent_span_id": b"" if number == root else blake3(b"%d" % root).digest(8),
        "name": f"tool_{number % 7}",
        "start_time_unix_nano": started,
        "end_time_unix_nano": started + 1_000_000,
        "attributes": _attributes(values),
    }


def _requests(numbers: range) -> list[bytes]:
    resource = {"attributes": _attributes({"service.name": "bench"})}
    batches = ([_span(number) for number in numbers[at : at + BATCH]] for at in range(0, len(numbers), BATCH))
    groups = ({"resource": resource, "scope_spans": [{"spans": spans}]} for spans in batches)
    return [ExportTraceServiceRequest(resource_spans=[group]).SerializeToString() for group in groups]


def _wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"a server took over {TIMEOUT} s")
        time.sleep(0.02)


def _rate(client: httpx.Client, stored: Callable[[], int], spans: int) -> float:
    """Send one request at a time, as an exporter does, and stop the clock when a query finds every span."""

    def timed(numbers: range) -> float:
        bodies, started = _requests(numbers), time.perf_counter()
        for body in bodies:
            client.post(
                "/v1/traces", content=body, headers={"content-type": "application/x-protobuf"}
            ).raise_for_status()
        _wait_for(lambda: stored() == numbers.stop)
        return time.perf_counter() - started

    timed(range(WARM_UP))
    return spans / timed(range(WARM_UP, WARM_UP + spans))


@contextmanager
def _process(command: list[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def _ours(spans: int) -> float:
    with scratch() as folder:
        command = [sys.executable, "-m", "ledger", "--ledger", str(folder / "ledger"), "serve", "--port", "0"]
        with _process(command, stdout=subprocess.PIPE) as server:
            banner = ""
            while "nlt_" not in banner:
                banner += next(server.stdout)
            url, token = re.search(r"http://\S+", banner)[0], re.search(r"nlt_\w+", banner)[0]
            headers = {"authorization": f"Bearer {token}"}
            with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=TIMEOUT) as client:
                return _rate(client, lambda: client.get("/v1/counts").json()["nodes"], spans)


def _phoenix(python: str, spans: int) -> float:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Phoenix is run only where loopback is the one interface")
    with scratch() as folder:
        settings = {
            "HOME": str(folder),
            "PHOENIX_WORKING_DIR": str(folder),
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        }

        def stored() -> int:
            # From its database: asking its API so often would slow its writes.
            with closing(sqlite3.connect(f"file:{folder}/phoenix.db?mode=ro", uri=True)) as database:
                return database.execute("SELECT COUNT(*) FROM spans").fetchone()[0]

        def is_up() -> bool:
            if server.poll() is not None:
                raise RuntimeError(f"Phoenix exited with status {server.returncode}")
            with suppress(httpx.TransportError):
                return client.get("/healthz").is_success
            return False

        command = [python, "-m", "phoenix.server.main", "serve"]
        with (
            _process(command, env=settings, cwd=folder, stdout=subprocess.DEVNULL) as server,
            httpx.Client(base_url="http://127.0.0.1:6006", trust_env=False, timeout=TIMEOUT) as client,
        ):
            _wait_for(is_up)
            return _rate(client, stored, spans)


def run(quick: bool) -> Iterator[Row]:
    spans = BATCH * (2 if quick else 8)
    work = f"{spans:,} spans over OTLP, until they can be queried"
    if python := os.environ.get("BENCH_PHOENIX"):
        isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [*isolated, sys.executable, "-m", __name__, python, str(spans)]
        ours, theirs = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
        yield Row(work, "spans/s", ours, "Phoenix", theirs, 30, higher_is_better=True)
    else:
        yield Row(work, "spans/s", _ours(spans), "Phoenix was not run: set BENCH_PHOENIX", higher_is_better=True)
    yield Row(f"{spans * 10:,} spans over OTLP", "spans/s", _ours(spans * 10), higher_is_better=True)


if __name__ == "__main__":
    print(json.dumps([_ours(int(sys.argv[2])), _phoenix(sys.argv[1], int(sys.argv[2]))]))
