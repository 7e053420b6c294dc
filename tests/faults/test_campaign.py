"""The quick form of the campaign. It has a process of its own, since it forks."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import unavailable
from tests.faults.campaign import FAULTS
from tests.faults.disk import Call, Disk, everything, nothing
from tests.faults.operations import OPERATIONS
from tests.services import NotInstalledError, find_program


def campaign(arguments):
    if not shutil.which("strace"):
        unavailable("strace is not installed")
    command = [sys.executable, "-m", "tests.faults", *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def test_no_fault_breaks_a_promise():
    done = campaign("--limit 1 --kills 2 --bytes 25")
    assert done.returncode == 0, done.stdout + done.stderr
    tried = {tuple(line.split()[:2]) for line in done.stdout.splitlines() if line.endswith("passed")}
    assert tried >= {(operation, fault) for operation in OPERATIONS for fault in FAULTS}


def test_a_sync_that_failed_is_made_again_by_the_retry():
    done = campaign("--operations erase copy --faults fail-once --at fsync fdatasync:1 --bytes 0")
    assert done.returncode == 0 and "passed" in done.stdout, done.stdout + done.stderr


def test_a_power_cut_is_noticed_when_syncs_do_nothing():
    done = campaign("--no-sync --operations append erase --faults power-cut --limit 0 --bytes 0")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "an acknowledged node was lost" in done.stdout or "does not verify" in done.stdout
    assert "erased bytes are in" in done.stdout


@pytest.mark.parametrize(
    ("syncs", "left"), [([], b"old"), (["3"], b"old"), (["4"], b""), (["3", "4"], b"new")], ids=str
)
def test_a_replaced_file_is_safe_only_once_it_and_its_directory_are_synced(syncs, left):
    disk = Disk(Path("/d"), {Path("/d/f"): b"old"})
    for name, result, *arguments in [
        ("openat", 3, "AT_FDCWD", b"/d/t", "O_CREAT"),
        ("write", 3, "3", b"new"),
        ("rename", 0, b"/d/t", b"/d/f"),
        ("openat", 4, "AT_FDCWD", b"/d", "O_RDONLY"),
        *(("fsync", 0, descriptor) for descriptor in syncs),
    ]:
        disk.apply(Call(name, arguments, result, False))
    assert disk.after_power_cut(nothing) == {Path("/d/f"): left}
    assert disk.after_power_cut(everything) == {Path("/d/f"): b"new"}


def test_a_killed_erasure_on_postgres_and_s3_is_finished_by_the_next():
    try:
        find_program("initdb"), find_program("minio")
    except NotInstalledError as error:
        unavailable(str(error))
    done = campaign("--servers --operations erase --faults kill --limit 1")
    assert done.returncode == 0 and done.stdout.count("1 passed") == 2, done.stdout + done.stderr
