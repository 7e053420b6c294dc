"""The command, as a process of its own."""

import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx

import ledger
from tests.server.spans import PROTOBUF, export, span
from tests.support import python, run_command


@contextmanager
def served(url):
    command = [sys.executable, "-m", "ledger", "--ledger", url, "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            banner = "".join(process.stdout.readline() for _ in range(5))
            banner += process.stdout.readline() if "First token" in banner else ""
            yield process, re.search(r"http://127\.0\.0\.1:\d+", banner)[0], re.findall(r"nlt_\w+", banner)
        finally:
            process.kill()


def test_what_was_acknowledged_survives_a_kill_and_a_retry_adds_nothing(sqlite_url):
    body = export(*(span(number) for number in range(1, 51))).SerializeToString()

    def send(address, secret):
        headers = PROTOBUF | {"authorization": f"Bearer {secret}"}
        return httpx.post(f"{address}/v1/traces", content=body, headers=headers, trust_env=False, timeout=30)

    with served(sqlite_url) as (process, address, (secret,)):
        assert send(address, secret).status_code == 200
    with ledger.open(sqlite_url) as led:
        assert len(led.search(limit=0)) == 50
        with served(sqlite_url) as (process, address, secrets):
            assert secrets == [] and send(address, secret).status_code == 200
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
        assert len(led.search(limit=0)) == 50 and led.verify().ok


def test_a_failed_start_does_not_use_up_the_first_token(sqlite_url):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = run_command(sqlite_url, "serve", "--port", taken.getsockname()[1])
    no_certificate = run_command(sqlite_url, "serve", "--port", 0, "--tls-cert", __file__)
    assert busy.exit_code == no_certificate.exit_code == 2
    assert "cannot listen" in busy.stderr and "TLS certificate" in no_certificate.stderr
    assert "No tokens" in run_command(sqlite_url, "tokens", "list").stdout


def test_without_the_extra_it_says_what_to_install(tmp_path):
    code = "import sys; sys.modules['litestar'] = None; from ledger.cli import main; main()"
    done = subprocess.run(python(code, "serve", "--port", 0), capture_output=True, text=True, cwd=tmp_path, timeout=60)
    assert done.returncode == 2 and "pip install '.[server]'" in done.stderr
    assert list(tmp_path.iterdir()) == []
