"""One key never signs two histories."""

import logging
import os
import shutil
import stat
import time
from pathlib import Path

import pytest

import ledger
from ledger.log.signed_notes import VerifierKey, open_proof
from tests.support import everything_stored, run_python, sql


def add(url, count=1):
    with ledger.open(url) as led:
        trace = led.trace("task")
        return [trace.add_node({"type": "step"}, "bob@example.com") for _ in range(count)][-1]


def verify(url, **options):
    with ledger.open(url) as led:
        return led.verify(**options)


def test_the_key_is_made_once_outside_the_ledger_with_one_warning(sqlite_url, home, caplog, monkeypatch, tmp_path):
    with caplog.at_level(logging.WARNING, "ledger"):
        add(sqlite_url)
        add(sqlite_url)
    (file,) = (home / "keys").iterdir()
    assert [str(file) in message for message in caplog.messages] == [True]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path))
    assert file.read_bytes().strip() not in everything_stored(sqlite_url)


def test_a_key_from_the_environment_is_never_written_down(sqlite_url, home, monkeypatch):
    monkeypatch.setenv("NODELEDGER_KEY", "short")
    with pytest.raises(ledger.InvalidInputError, match="at least 32"):
        add(sqlite_url)
    monkeypatch.setenv("NODELEDGER_KEY", "0f" * 32)
    add(sqlite_url)
    assert not (home / "keys").exists()
    monkeypatch.setenv("NODELEDGER_KEY", "1f" * 32)
    with pytest.raises(ledger.MissingKeyError, match="not its current one"):
        add(sqlite_url)


def test_a_passphrase_works_as_a_key_through_a_rotation(sqlite_url, home, monkeypatch):
    monkeypatch.setenv("NODELEDGER_KEY", "seven words make a good long passphrase")
    with ledger.open(sqlite_url) as led:
        led.rotate_key()
        exported = led.export_key()
    assert add(sqlite_url) == "node_001"
    shutil.rmtree(home / "keys")
    monkeypatch.setenv("NODELEDGER_KEY", exported)
    assert add(sqlite_url) == "node_002"


def test_a_copy_reads_and_verifies_but_must_be_adopted_to_be_written(sqlite_url, tmp_path):
    add(sqlite_url)
    first_key, copy = verify(sqlite_url).key, shutil.copytree(sqlite_url, tmp_path / "copy")
    add(sqlite_url)
    assert verify(copy).ok
    with pytest.raises(ledger.AdoptionRequiredError, match="is a copy"):
        add(copy)
    with ledger.open(copy) as led:
        assert VerifierKey.parse(led.adopt()).name != VerifierKey.parse(first_key).name
        assert led.get_node("task:1").result == "bob@example.com"
    assert (add(copy), add(sqlite_url)) == ("node_002", "node_003")
    report = verify(copy, key=first_key)
    assert report.ok and "adopted" in report.notes[0]


def test_a_moved_ledger_needs_nothing(sqlite_url, tmp_path):
    add(sqlite_url)
    moved = shutil.move(sqlite_url, tmp_path / "moved")
    add(sqlite_url)  # Another ledger now stands where it was.
    assert add(moved) == "node_002"
    assert verify(moved).ok
    with pytest.raises(ledger.AdoptionRequiredError):
        add(shutil.copytree(moved, tmp_path / "copy"))


@pytest.mark.parametrize("in_place", [True, False])
def test_a_restored_backup_is_caught_until_it_is_adopted(sqlite_url, tmp_path, in_place):
    add(sqlite_url)
    backup = shutil.copytree(sqlite_url, tmp_path / "backup")
    add(sqlite_url, 3)
    shutil.rmtree(sqlite_url)
    restored = shutil.move(backup, sqlite_url) if in_place else backup
    assert [problem.kind for problem in verify(restored).problems] == ["checkpoint"]
    with pytest.raises(ledger.AdoptionRequiredError, match="older copy"):
        add(restored)
    with ledger.open(restored) as led:
        led.adopt()
    assert add(restored) == "node_002"
    assert verify(restored).ok


def test_a_tail_cut_under_a_live_writer_is_not_signed_over(sqlite_url):
    with ledger.open(sqlite_url) as led:
        trace = led.trace("task")
        trace.add_node({"type": "step"})
        trace.add_node({"type": "cut"})
        sql(sqlite_url, "DELETE FROM segments WHERE stop = (SELECT max(stop) FROM segments)")
        with pytest.raises(ledger.AdoptionRequiredError):
            trace.add_node({"type": "step"})


def test_the_last_commit_of_an_idle_writer_is_remembered_without_a_close(sqlite_url):
    with ledger.open(sqlite_url) as led:
        trace = led.trace("task")
        for _ in range(3):
            trace.add_node({"type": "step"})
        witness, deadline = led.asynchronous._log.guard.seen, time.monotonic() + 20
        while witness.last_here().note != led.checkpoint():
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_lost_key_is_replaced_by_adoption_which_the_old_key_does_not_vouch_for(sqlite_url, home):
    add(sqlite_url)
    first_key = verify(sqlite_url).key
    shutil.rmtree(home / "keys")
    with pytest.raises(ledger.MissingKeyError, match="adopt"):
        add(sqlite_url)
    with ledger.open(sqlite_url) as led:
        led.adopt()
    assert add(sqlite_url) == "node_002"
    with ledger.open(sqlite_url) as led:
        assert led.get_node("task:2").result == "bob@example.com"
        assert led.get_node("task:1").result.startswith("[masked:email:")
        with pytest.raises(ledger.MissingKeyError):
            led.trace("task").get_resume_info()
    assert verify(sqlite_url).ok and "WITHOUT" in verify(sqlite_url).notes[0]
    assert [problem.kind for problem in verify(sqlite_url, key=first_key).problems] == ["key"]


def test_a_proof_holds_the_event_and_checks_with_the_key_alone(url):
    add(url, 300)
    with ledger.open(url) as led:
        key = VerifierKey.parse(led.verifier_key())
        for label in ("root", "017", "300"):
            node = led.get_node(f"task:{label}")
            assert bytes.fromhex(node.id.replace("-", "")) in open_proof(led.prove(node.id), [key])


def test_a_newer_format_is_refused(sqlite_url):
    add(sqlite_url)
    sql(sqlite_url, "UPDATE settings SET value = '2' WHERE name = 'log_format'")
    for attempt in (add, verify):
        with pytest.raises(ledger.FormatVersionError, match="upgrade"):
            attempt(sqlite_url)


def test_the_place_of_the_blobs_is_remembered(sqlite_url, tmp_path):
    big = bytes(range(256)).hex() * 5000
    with ledger.open(sqlite_url, blobs=tmp_path / "blobs") as led:
        led.trace("task").add_node({"type": "big"}, big)
    assert list((tmp_path / "blobs").rglob("*.pack")) and not Path(sqlite_url, "packs").exists()
    with ledger.open(sqlite_url) as led:
        assert led.get_node("task:1").result == big
    with pytest.raises(ledger.InvalidInputError, match="keeps its blobs in"), ledger.open(sqlite_url, blobs=tmp_path):
        pass


def test_a_closed_ledger_leaves_no_file_open(tmp_path):
    add(str(tmp_path / "first"))
    before = len(os.listdir("/dev/fd"))
    for number in range(5):
        add(str(tmp_path / str(number)))
    assert len(os.listdir("/dev/fd")) <= before


def test_a_daemon_that_closes_what_it_inherits_has_no_file_overwritten(sqlite_url, tmp_path):
    script = """
        import os, sys, ledger
        trace = ledger.open(sys.argv[1]).__enter__().trace("task")
        trace.add_node({"type": "parent"})
        if not os.fork():
            os.closerange(3, 256)
            own = [os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT) for _ in range(32)]
            trace.add_node({"type": "child"})
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_python(script, sqlite_url, tmp_path / "own")
    assert (tmp_path / "own").read_bytes() == b"" and verify(sqlite_url).ok
