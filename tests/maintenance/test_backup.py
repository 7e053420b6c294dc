import asyncio
import json
import stat

import pytest

import ledger
from tests.maintenance.support import MARKER, assert_verifies, names, prose
from tests.support import everything_stored, run_command

VALUE = {"mail": "ada@example.org", "text": prose(0, 1_200_000)}


def new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path / "new home"))
    for name in ("NODELEDGER_KEY", "NODELEDGER_BLOBS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("include_key", [False, True])
async def test_a_live_ledger_comes_back_on_a_new_machine(led, trace, tmp_path, monkeypatch, include_key):
    await trace.add_node({"type": "step"}, VALUE)

    async def write():
        while True:
            await trace.add_node({"type": "busy"}, None)

    writing = asyncio.ensure_future(write())
    backup = await led.backup(tmp_path / "backup", include_key=include_key)
    writing.cancel()
    secret, verifier = await led.export_key(), await led.verifier_key()
    assert backup.includes_key == include_key and backup.packs == 1
    new_machine(monkeypatch, tmp_path)
    assert (secret.encode() in everything_stored(backup.path)) == include_key
    if include_key:
        assert stat.S_IMODE((tmp_path / "backup" / "ledger.key").stat().st_mode) == 0o600
    else:
        with pytest.raises(ledger.MissingKeyError):
            await ledger.Ledger.restore_backup(backup.path, tmp_path / "back")
        assert not (tmp_path / "back").exists()
        monkeypatch.setenv("NODELEDGER_KEY", secret)
    await ledger.Ledger.restore_backup(backup.path, tmp_path / "back")
    async with ledger.open(tmp_path / "back") as restored:
        resumed = await restored.trace("task")
        assert (await resumed.get_node("node_001")).result == VALUE
        await resumed.add_node({"type": "step"}, "onwards")
        report = await restored.verify(key=verifier, checkpoint=backup.checkpoint)
        assert report.ok and any("adopted" in note for note in report.notes)
        await restored.erase("task")
        assert not list((tmp_path / "back" / "packs").iterdir())


async def test_a_backup_restores_onto_any_backend_and_erasure_reaches_it(url, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("NODELEDGER_BLOBS", raising=False)
        async with ledger.open(tmp_path / "lost") as led:
            await led.trace("task", VALUE)
            await led.backup(tmp_path / "backup")
    await ledger.Ledger.restore_backup(tmp_path / "backup", url)
    async with ledger.open(url) as restored:
        await assert_verifies(restored)
        assert (await restored.erase("task")).purged


async def test_an_update_takes_erasures_along_and_the_backup_is_never_written(led, tmp_path, monkeypatch):
    await led.trace("doomed", MARKER), await led.trace("kept")
    await led.backup(tmp_path / "backup")
    await led.erase("doomed")
    await led.backup(tmp_path / "backup")
    assert MARKER.encode() not in everything_stored(tmp_path / "backup")
    monkeypatch.delenv("NODELEDGER_BLOBS", raising=False)
    async with ledger.open(tmp_path / "backup") as backup:
        assert await names(backup) == ["kept"]
        for write in (backup.compact, lambda: backup.trace("new")):
            with pytest.raises(ledger.AdoptionRequiredError):
                await write()


def test_the_command_says_whether_the_key_is_in_and_overwrites_nothing(sqlite_url, tmp_path):
    with ledger.open(sqlite_url) as led:
        led.trace("task", VALUE)
    backup = tmp_path / "backup"
    assert run_command(sqlite_url, "backup", f"{sqlite_url}/inside").exit_code == 2
    assert "does NOT include the key" in run_command(sqlite_url, "backup", backup).stdout
    assert "INCLUDES the key" in run_command(sqlite_url, "backup", backup, "--include-key").stdout
    assert json.loads(run_command(sqlite_url, "backup", backup, "--json").stdout)["includes_key"]
    assert run_command(sqlite_url, "backup", "--restore", backup).exit_code == 2
    assert run_command(tmp_path / "back", "backup", "--restore", backup).exit_code == 0
    assert run_command(tmp_path / "back", "verify").exit_code == 0
    next((backup / "packs").iterdir()).unlink()
    damaged = run_command(tmp_path / "again", "backup", "--restore", backup)
    assert damaged.exit_code == 1 and "does not verify" in damaged.stderr and not (tmp_path / "again").exists()
