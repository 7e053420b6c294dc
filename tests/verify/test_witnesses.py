import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from base64 import b64decode
from contextlib import asynccontextmanager, contextmanager
from hashlib import sha256

import anyio
import httpx
import pytest
from nacl.signing import VerifyKey

import ledger
from ledger.log.cosignatures import AddCheckpoint, cosigned_message
from ledger.log.keys import Secret
from ledger.log.signed_notes import Checkpoint, split_note, unchecked_checkpoint
from ledger.server import Server, witnessing
from ledger.verify.witnesses import http
from tests.conftest import unavailable
from tests.services import free_port
from tests.support import python, run_command, sql


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def witness_of(tmp_path):
    """Start a witness, always on the same ledger and port, and name it in the given ledger."""
    port = free_port()

    @asynccontextmanager
    async def start(led, *keys):
        keys = keys or [await led.verifier_key()]
        async with (
            ledger.open(tmp_path / "witness", blobs=tmp_path / "witness-packs") as own,
            Server(own, port=port, witness_for=keys) as server,
        ):
            await led.add_witness(server.url, key=server.witness_key)
            yield server

    return start


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    return lambda: monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path_factory.mktemp("machine")))


async def add(led, *results):
    trace = await led.trace("payments")
    for result in results:
        await trace.add_node({"type": "pay"}, result)
    return unchecked_checkpoint(await led.checkpoint()).size


async def sync(led):
    (witness,) = await led.sync_witnesses()
    return witness


async def post(server, body, **headers):
    async with httpx.AsyncClient(trust_env=False) as client:
        return await client.post(f"{server.url}/add-checkpoint", content=str(body), headers=headers)


async def test_a_stranger_learns_up_to_where_and_when_the_log_is_vouched_for(led, url, witness_of, new_machine):
    async with witness_of(led) as server:
        size, began = await add(led, 1, 2), time.time() - 1
        assert await led.sync_witnesses() == await led.witnesses()
        await add(led, 3)
        checkpoint = await led.checkpoint()
        new_machine()
        async with ledger.open(url) as stranger:
            for options in ({}, {"checkpoint": checkpoint, "only_new": True}):
                report = await stranger.verify(witness=server.witness_key, **options)
                (vouched,) = report.witnessed
                assert report.ok and vouched.trusted and (vouched.witness, vouched.events) == (server.witness_key, size)
                assert began <= vouched.time.timestamp() <= time.time()
                assert f"up to event {size - 1}, as of {vouched.time:%Y-%m-%d %H:%M}" in " ".join(report.proved)
                assert f"saw events {size} to {size}" in " ".join(report.not_proved)
    plain = await led.verify()
    assert not plain.witnessed[0].trusted and "vouches" in plain.notes[0] and "vouches" not in " ".join(plain.proved)
    assert (await led.verify(witness=server.witness_key)).found("witness")
    offline = await led.verify(witness=f"{server.witness_key}@offline")
    assert offline.ok and "has seen no later checkpoint" in " ".join(offline.not_proved)
    assert (await led.verify(witness=f"{server.witness_key}@{server.url}")).found("witness")


@pytest.mark.parametrize(
    ("kept", "rewritten"),
    [("no cosignature", (1,)), ("the newest", (1, 1)), *(("an earlier one", (1,) * count) for count in range(3))],
)
async def test_a_key_holders_rewrite_is_caught_on_a_new_machine(
    local, sqlite_url, tmp_path, witness_of, new_machine, kept, rewritten
):
    async with witness_of(local) as server:
        await add(local, 10)
        await sync(local)
        await local.backup(forged := tmp_path / "forged", verify=False)
        await add(local, 1_000_000)
        await sync(local)
        sql(forged, "DELETE FROM settings WHERE name = 'standing'")
        new_machine()
        async with ledger.open(forged, key=await local.export_key()) as holder:
            await add(holder, *rewritten)
            assert re.search("another history|it was cut", (await sync(holder)).error)
        if kept != "an earlier one":
            ((newest,),) = sql(sqlite_url, "SELECT value FROM settings WHERE name = 'cosigned'")
            sql(
                forged,
                "UPDATE settings SET value = ? WHERE name = 'cosigned'",
                newest if kept == "the newest" else "{}",
            )
        new_machine()
        command = (forged, "verify", "--key", await local.verifier_key())
        assert run_command(*command).exit_code == (kept == "the newest")
        result = await asyncio.to_thread(run_command, *command, "--witness", server.witness_key)
        assert result.exit_code == 1 and "rewritten" in result.stdout and "vouches" not in result.stdout
    assert run_command(*command, "--witness", server.witness_key).exit_code == 1  # The witness is away.
    # If it is not asked, only an earlier cosignature passes, and for no more than it covers.
    offline = json.loads(run_command(*command, "--witness", f"{server.witness_key}@offline", "--json").stdout)
    assert [each["events"] for each in offline["witnessed"]] == [4] * (kept == "an earlier one")
    assert offline["ok"] == (kept == "an earlier one")


async def test_a_url_that_the_witness_never_cosigned_is_not_asked(local, witness_of):
    async with witness_of(local) as server:
        await sync(local)
        with socket.create_server(("127.0.0.1", 0)) as other:
            await local.add_witness(f"http://127.0.0.1:{other.getsockname()[1]}", key=server.witness_key)
            report = await local.verify(witness=server.witness_key)
    assert report.ok and f"unless {server.url} is its own" in " ".join(report.not_proved)


async def test_a_tree_that_was_cosigned_as_another_logs_proves_nothing(local, sqlite_url, witness_of):
    other = Secret("o" * 32).signer("example.com/other")
    async with witness_of(local, str(other.key)) as server:
        _, size, root = unchecked_checkpoint(await local.checkpoint())
        note = other.note(Checkpoint(other.key.name, size, root).text)
        note += (await post(server, AddCheckpoint(0, [], note))).text
        assert "does not know this ledger's key (404)" in (await sync(local)).error
    sql(sqlite_url, "INSERT INTO settings VALUES ('cosigned', ?)", json.dumps({server.witness_key: note}))
    assert (await local.verify(witness=server.witness_key)).found("witness")


async def test_a_lost_answer_is_made_good_through_a_409(local, sqlite_url, witness_of):
    async with witness_of(local):
        await sync(local)
    sql(sqlite_url, "DELETE FROM settings WHERE name = 'cosigned'")
    async with witness_of(local):  # It remembers through a restart.
        size = await add(local, 1)
        assert [(each.events, each.error) for each in await asyncio.gather(sync(local), sync(local))] == [
            (size, None)
        ] * 2


async def test_the_witness_follows_rotations_and_then_refuses_the_old_key(local, witness_of):
    first, secret = await local.verifier_key(), Secret.parse(await local.export_key())
    for _ in range(2):
        async with witness_of(local, first) as server:
            await sync(local)
            await local.rotate_key()
            await local.rotate_key()
            size = await add(local, 1)
            assert (await sync(local)).events == size
            checkpoint = unchecked_checkpoint(await local.checkpoint())
            thief = Secret("t" * 32).signer(checkpoint.origin)
            claim = {http.KEY_CHANGES: f"{size} {thief.key} {'A' * 86}=="}
            for signer in (secret.signer(checkpoint.origin), thief):
                answer = await post(server, AddCheckpoint(size, [], signer.note(checkpoint.text)), **claim)
                assert answer.status_code == 403
            assert (await local.verify(key=first, witness=server.witness_key)).witnessed[0].events == size


async def test_an_adoption_hides_no_lost_events_until_the_witness_accepts_it(local, tmp_path, witness_of):
    first = await local.verifier_key()
    async with witness_of(local) as server:
        await sync(local)
        await local.backup(tmp_path / "backup")
        await add(local, 1, 2, 3)
        await sync(local)
        await ledger.Ledger.restore_backup(tmp_path / "backup", tmp_path / "restored")
        restored = await ledger.open(tmp_path / "restored")
        assert (await restored.verify(witness=server.witness_key)).found("witness")
    async with witness_of(restored, first, await restored.verifier_key()):
        await sync(restored)
        report = await restored.verify(witness=server.witness_key)
    await restored.aclose()
    assert report.ok and "left some of them behind" in " ".join(report.notes)


async def test_each_refusal_has_the_status_of_the_specification(local, witness_of):
    async with witness_of(local) as server:
        old = await local.checkpoint()
        origin, size, root = unchecked_checkpoint(old)
        signer = Secret.parse(await local.export_key()).signer(origin)
        await add(local, 1, 2, 3)
        good = AddCheckpoint.parse(await local.prove_consistency(old))
        unknown, wrong = Secret("u" * 32).signer("example.com/unknown"), Secret("u" * 32).signer(origin)
        for body, status in [
            ("", 400),
            (f"old 00\n\n{old}", 400),
            (AddCheckpoint(0, [root] * 64, old), 400),
            (AddCheckpoint(size + 1, [], old), 400),
            (AddCheckpoint(0, [], unknown.note(Checkpoint(unknown.key.name, size, root).text)), 404),
            (AddCheckpoint(0, [], wrong.note(Checkpoint(origin, size, root).text)), 403),
            (AddCheckpoint(0, [root], old), 422),
            (AddCheckpoint(0, [], signer.note(Checkpoint(origin, 0, root).text)), 422),
            (AddCheckpoint(0, [], old), 200),
            (AddCheckpoint(size, [], signer.note(Checkpoint(origin, size, root[::-1]).text)), 422),
            (good._replace(proof=[each[::-1] for each in good.proof]), 422),
            (good._replace(old_size=0, proof=[]), 409),
        ]:
            assert (answer := await post(server, body)).status_code == status, body
        assert (answer.text, answer.headers["content-type"]) == (f"{size}\n", "text/x.tlog.size")
        racing = await asyncio.gather(*(post(server, good) for _ in range(4)))
        assert sorted(answer.status_code for answer in racing) == [200, 409, 409, 409]
    # Checked here from the specification alone.
    (line,) = [answer.text for answer in racing if answer.status_code == 200]
    name, key_id, encoded = server.witness_key.split("+", 2)
    key, raw = b64decode(encoded), b64decode(line.removeprefix(f"— {name} "))
    assert key[0] == 4 and raw[:4] == bytes.fromhex(key_id) == sha256(f"{name}\n".encode() + key).digest()[:4]
    text = good.note.partition("\n\n")[0]
    VerifyKey(key[1:]).verify(f"cosignature/v1\ntime {int.from_bytes(raw[4:12])}\n{text}\n".encode(), raw[12:])


def test_the_examples_of_the_specifications_are_read():
    """They come without their keys, so they fix the layout and the signed message."""
    text = "example.com/behind-the-sofa\n20852163\nCsUYapGGPo4dkMgIAUqom/Xajj7h2fB2MPA3j2jxq2I=\n"
    line = "jWbPPwAAAABkGFDLEZMHwSRaJNiIDoe9DYn/zXcrtPHeolMI5OWXEhZCB9dlrDJsX3b2oyin1nPZqhf5nNo0xUe+mbIUBkBIfZ+qnA=="
    note = f"{text}\n— witness.example.com/w1 {line}\n"
    ((_, _, signature),) = split_note(note)[1]
    assert len(signature) == 72
    assert cosigned_message(text, int.from_bytes(signature[:8])) == f"cosignature/v1\ntime 1679315147\n{text}"
    body = f"old 20852014\nPlRNCrwHpqhGrupue0L7gxbjbMiKA9temvuZZDDpkaw=\n\n{note}"
    request = AddCheckpoint.parse(body)
    assert (request.old_size, len(request.proof[0]), request.note, str(request)) == (20852014, 32, note, body)


async def test_a_bundle_carries_its_cosignatures(local, sqlite_url, tmp_path, witness_of):
    async with witness_of(local) as server:
        size = await add(local, *range(20))
        await sync(local)
    for name in "abc":
        await local.trace(name)
    key, file = server.witness_key, tmp_path / "bundle.zip"
    for task, claim in (("payments", "vouches for every event"), ("c", "did not rewrite c")):
        await local.bundle(task, file)
        report = ledger.verify_bundle(file, witness=key)
        assert report.ok and report.witnessed[0].events == size and claim in " ".join(report.proved + report.not_proved)
    assert not ledger.verify_bundle(file).witnessed[0].trusted
    assert run_command(sqlite_url, "verify", file, "--witness", await local.verifier_key()).exit_code == 1
    sql(sqlite_url, "UPDATE settings SET value = replace(value, ?, ?) WHERE name = 'cosigned'", f"n{size}\\", "n3\\")
    await local.bundle("payments", file)
    assert ledger.verify_bundle(file).found("witness") and (await local.verify()).found("witness")


async def test_a_server_sends_by_itself_and_a_silent_witness_holds_nothing_up(local, witness_of, monkeypatch):
    monkeypatch.setattr(witnessing, "SEND_EVERY", 0.02)
    monkeypatch.setattr(witnessing, "_LAST_SEND_WITHIN", 0.3)
    monkeypatch.setattr(http, "TIMEOUT", 60)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        await local.add_witness(f"http://127.0.0.1:{silent.getsockname()[1]}", key=await local.verifier_key())
        async with witness_of(local), Server(local, port=0):
            with anyio.fail_after(20):
                for _ in range(2):
                    size = await add(local, 1)
                    while [witness.events for witness in await local.witnesses()] != [0, size]:
                        await anyio.sleep(0.02)
            size = await add(local, 2)
    assert (await local.witnesses())[1].events == size


@pytest.mark.parametrize("url", ["file:///nothing", "http://me:pw@127.0.0.1", "127.0.0.1:1", "http://127.0.0.1/?a"])
async def test_a_bad_url_or_key_is_refused(local, url):
    with pytest.raises(ledger.InvalidInputError, match="URL is"):
        await local.add_witness(url, key=await local.verifier_key())
    with pytest.raises(ledger.InvalidInputError, match="witness's Ed25519 key"):
        await local.verify(witness=url)


@contextmanager
def started(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_the_commands(sqlite_url, tmp_path):
    def run(*words, status=0):
        result = run_command(sqlite_url, *words)
        assert result.exit_code == status, result.output
        return result.output

    with ledger.open(sqlite_url) as led:
        log_key = led.verifier_key()
    assert "no witness" in run("witness", "sync", status=2)
    serve = ["--ledger", tmp_path / "witness", "serve", "--port", 0, "--witness-for", log_key]
    with started(python("from ledger.cli import main; main()", *serve)) as process:
        url = next(line for line in process.stdout if "Witness" in line).split()[1].rstrip(",")
        key = process.stdout.readline().strip()
        run("witness", "add", url, "--key", run_command(tmp_path / "witness", "keys", "show").stdout)
        assert "nothing yet" in run("witness", "list") and "cosigned nothing" in run(
            "verify", "--witness", key, status=1
        )
        run("witness", "sync")
        assert "vouches for the log up to event 1" in run("verify", "--witness", f"{key}@{url}")
    assert "cannot be reached" in run("witness", "sync", status=1)
    assert [(each["key"], each["events"]) for each in json.loads(run("witness", "list", "--json"))] == [(key, 2)]
    run("witness", "remove", url)
    assert "no witness" in run("witness", "list") and "up to event 1" in run("verify", "--witness", f"{key}@offline")


async def test_a_witness_that_others_wrote_cosigns(local, sqlite_url, tmp_path):
    if not (program := shutil.which("aics-witness", path=f"{os.environ['PATH']}:{sys.prefix}/bin")):
        unavailable("aics-witness is not installed; tests/run.sh installs it where it can")

    def theirs(*words):
        command = [program, *words, "--config", tmp_path / "witness.json"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    address, log_key = f"127.0.0.1:{free_port()}", await local.verifier_key()
    key = theirs("init", "--name", "witness.example/w1", "--listen", address)
    theirs("add-log", "--origin", log_key.partition("+")[0], "--vkey", log_key)
    await local.add_witness(f"http://{address}", key=key)
    with started([program, "serve", "--config", tmp_path / "witness.json"]), anyio.fail_after(60):
        while "cannot be reached" in ((await sync(local)).error or ""):
            await anyio.sleep(0.1)
        for change in (None, "DELETE FROM settings WHERE name = 'cosigned'", "rotate"):
            if change:
                await local.rotate_key() if change == "rotate" else sql(sqlite_url, change)
            size = await add(local, 1, 2, 3)
            assert ((witness := await sync(local)).error, witness.events) == (None, size)
        report = await local.verify(key=log_key, witness=f"{key}@http://{address}")
    assert report.ok and [vouched.events for vouched in report.witnessed] == [size]
