import os
import shutil
import subprocess

import pytest

import blobstore
import ledger
from tests.conftest import unavailable


@pytest.fixture
async def store(tmp_path_factory):
    async with blobstore.open(tmp_path_factory.mktemp("store")) as opened:
        yield opened


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
async def local_trace(sqlite_url):
    """For long random runs, whose subject does not depend on the backend."""
    async with ledger.open(sqlite_url) as led:
        yield await led.trace("task")


@pytest.fixture
def git(tmp_path):
    """Run real git, without the user's settings, in a new repository at `git.folder`."""
    if not shutil.which("git"):
        unavailable("git is not installed")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "XDG_CONFIG_HOME": str(tmp_path)}

    def run(*arguments, stdin=None, check=True):
        done = subprocess.run(["git", *arguments], cwd=run.folder, env=environment, input=stdin, capture_output=True)
        assert not (check and done.returncode), done.stderr.decode(errors="replace")
        return done

    def commit(*parents, message="commit"):
        run("add", "-A")
        tree = run("write-tree").stdout.strip()
        options = [word for parent in parents for word in ("-p", parent)]
        return run("commit-tree", tree, "-m", message, *options).stdout.decode().strip()

    for role in ("AUTHOR", "COMMITTER"):
        environment |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.com"}
    run.commit = commit
    run.folder = tmp_path / "repository"
    run.folder.mkdir()
    run("init", "-q", "--template=")
    return run
