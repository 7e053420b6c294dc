"""What a container does to a program: its home vanishes, and it is stopped by SIGTERM."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import ledger
from blobstore.files import write_durably
from ledger.log import mounts
from tests.support import python, run_command

LAYER = "1 0 0:1 / / rw - overlay overlay rw"
DISK = "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"
VOLUME = "2 1 8:1 /var/lib/docker/volumes/v/_data {ledger} rw - ext4 /dev/sda1 rw"
HOME_VOLUME = "3 1 8:1 /var/lib/docker/volumes/h/_data {home} rw - ext4 /dev/sda1 rw"
HOME_IN_MEMORY = "3 1 0:2 / {home} rw - tmpfs tmpfs rw"
HOME_EMPTY_DIR = "3 1 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/home {home} rw - xfs /dev/sda1 rw"


@pytest.fixture
def mounted(tmp_path, home, monkeypatch):
    """Give the process this table of mounts, and return a place for a ledger."""
    for name in ("CI", "JENKINS_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mountinfo")

    def mount(*lines):
        table = "".join(f"{line}\n" for line in lines)
        mounts.MOUNT_TABLE.write_text(table.format(ledger=f"{tmp_path}/my\\040data", home=home))
        return tmp_path / "my data" / "ledger"

    return mount


@pytest.mark.parametrize("table", [(LAYER, VOLUME), (DISK, HOME_IN_MEMORY), (LAYER, VOLUME, HOME_EMPTY_DIR)])
async def test_a_key_is_not_put_where_it_will_vanish(mounted, home, table):
    url = mounted(*table)
    with pytest.raises(ledger.MissingKeyError, match=r"Set NODELEDGER_HOME .* NODELEDGER_KEY"):
        await ledger.open(url)
    assert not (home / "keys").exists() and "there is no ledger" in run_command(url, "tasks").stderr
    async with ledger.open(url, key="k" * 32) as led:
        key = await led.verifier_key()
        with pytest.raises(ledger.MissingKeyError, match="NODELEDGER_HOME"):
            await led.rotate_key()
        await led.trace("task")
        assert await led.verifier_key() == key


@pytest.mark.parametrize(
    ("table", "ci"),
    [
        pytest.param((DISK,), "", id="laptop"),
        pytest.param((DISK, VOLUME), "", id="laptop with a second disk"),
        pytest.param((LAYER,), "", id="both in one container"),
        pytest.param((LAYER, HOME_IN_MEMORY), "", id="both in one container, with a tmpfs"),
        pytest.param((LAYER, VOLUME, HOME_VOLUME), "", id="both on volumes"),
        pytest.param((LAYER, VOLUME, HOME_IN_MEMORY, HOME_VOLUME), "", id="a volume over a tmpfs"),
        pytest.param((LAYER, VOLUME), "true", id="CI"),
        pytest.param((), "", id="unknown"),
    ],
)
async def test_a_key_that_lasts_as_long_as_its_ledger_is_made(mounted, home, monkeypatch, table, ci):
    monkeypatch.setenv("CI", ci)
    await (await ledger.open(mounted(*table))).aclose()
    assert len(list((home / "keys").iterdir())) == 1


def test_the_kernels_own_table_is_understood():
    if not os.path.ismount("/dev/shm"):
        pytest.skip("this system has no /dev/shm")
    assert mounts.vanishing_storage(Path("/dev/shm/not/made/yet")) == "a file system in memory"
    assert mounts.vanishing_storage(Path("/proc/self")) is None


def run(code, url):
    environment = os.environ | {"NODELEDGER_URL": str(url)}
    return subprocess.run(python(code), capture_output=True, text=True, timeout=60, env=environment)


@pytest.mark.parametrize(
    ("cause", "start", "error"),
    [
        ("key", "ledger.configure(os.environ['NODELEDGER_URL'])", "MissingKeyError"),
        ("key", "ledger.skill(print)('effect')", "MissingKeyError"),
        ("copy", "ledger.skill(print)('effect')", "AdoptionRequiredError"),
        ("file", "ledger.skill(print)('effect')", "FileSystemStateError"),
    ],
)
def test_a_cause_that_cannot_heal_raises_before_any_call_runs(sqlite_url, home, tmp_path, cause, start, error):
    with ledger.open(sqlite_url) as led:
        led.trace("task")
    url = shutil.copytree(sqlite_url, tmp_path / "copy") if cause == "copy" else sqlite_url
    if cause == "key":
        shutil.rmtree(home)
    done = run(f"import os, ledger; {start}", f"{url}/ledger.db/below" if cause == "file" else url)
    assert (done.returncode, done.stdout) == (1, "") and error in done.stderr.splitlines()[-1]


def test_a_run_whose_key_was_lost_says_so_and_repeats_nothing(book, home):
    effects = []
    pay = ledger.skill("pay")(effects.append)
    with ledger.run("old"):
        pay(1)
    shutil.rmtree(home)
    assert run_command(book.url, "adopt").exit_code == 0
    with pytest.raises(ledger.MissingKeyError, match="key that was lost"), ledger.run("old", resume=True):
        pay(1)
    for _ in range(2):
        with ledger.run("new", resume=True):
            pay(2)
    assert effects == [1, 2]


STOPPED = """
import os, signal, sys, threading, time
{before}
import ledger
from ledger.recording import configured_ledger, queue, sigterm
queue.CallQueue.linger, sigterm._PAUSE = 60, 0.2
step = ledger.skill("step")(lambda number: number)
def work():
    for number in range(50):
        step(number)
def stop(*_):
    os.kill(os.getpid(), signal.SIGTERM)
{then}
time.sleep(30)
"""


@pytest.mark.parametrize(
    ("before", "then", "status"),
    [
        pytest.param("", "work(); stop()", -signal.SIGTERM, id="no handler"),
        pytest.param(
            "", "t = threading.Thread(target=work); t.start(); t.join(); stop()", -signal.SIGTERM, id="thread"
        ),
        pytest.param(
            "",
            "work()\nwith configured_ledger()._log.database.transaction(write=True): stop()",
            -signal.SIGTERM,
            id="in the middle of a commit",
        ),
        pytest.param("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))", "work(); stop()", 7, id="its own"),
        pytest.param("signal.signal(signal.SIGTERM, signal.SIG_IGN)", "work(); stop(); sys.exit(7)", 7, id="ignored"),
        pytest.param(
            "",
            "old = signal.signal(signal.SIGTERM, lambda *given: old(*given)); work(); stop(); sys.exit(7)",
            7,
            id="its own, which calls the one before",
        ),
    ],
)
def test_sigterm_writes_what_is_queued(sqlite_url, before, then, status):
    done = run(STOPPED.format(before=before, then=then), sqlite_url)
    with ledger.open(sqlite_url) as led:
        assert (done.returncode, len(led.search(name="step", limit=0))) == (status, 50), done.stderr


@pytest.mark.parametrize(("failure", "plain_syncs"), [(None, 0), (errno.ENOTSUP, 2), (errno.EIO, None)])
def test_macos_is_asked_to_flush_the_drive(tmp_path, monkeypatch, failure, plain_syncs):
    full, plain = [], []

    def control(_, command):
        full.append(command)
        if failure:
            raise OSError(failure, "refused")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", plain.append)
    if plain_syncs is None:
        with pytest.raises(OSError, match="refused"):
            write_durably(tmp_path / "key", b"secret")
    else:
        write_durably(tmp_path / "key", b"secret")
        assert (full, len(plain)) == ([51, 51], plain_syncs)
