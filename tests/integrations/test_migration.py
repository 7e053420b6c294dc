import json
import sqlite3
from contextlib import closing

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from ledger.integrations.langgraph import LedgerSaver
from tests.integrations.graphs import chat, history, order, reducers, review, thread
from tests.support import run_command


@pytest.fixture
def source(tmp_path):
    with SqliteSaver.from_conn_string(str(tmp_path / "old saver?.db")) as saver:
        yield saver, tmp_path / "old saver?.db"


def test_every_thread_is_copied_once_and_carries_on(source, url, cli):
    old, path = source
    for name, reducer in reducers().items():
        chat(old, reducer, until=6).invoke({"messages": [HumanMessage("write to ann@example.com")]}, thread(name))
    review(old).invoke({"order": order()}, thread("review"))
    count = len(list(old.list(None)))
    first = json.loads(cli("migrate", path, "--json").stdout)
    assert (first["threads"], first["checkpoints"], first["present"]) == (4, count, 0)
    new = LedgerSaver(url)
    assert list(new.list(None)) == list(old.list(None))

    chat(old).invoke({"messages": [HumanMessage("more")]}, thread("add_messages"))
    assert "added 3 checkpoints" in cli("migrate", path).stdout
    assert json.loads(cli("migrate", path, "--json").stdout)["writes"] == 0
    for name, reducer in reducers().items():
        for saver in (old, new):
            chat(saver, reducer).invoke({"messages": [HumanMessage("last", id="last")]}, thread(name))
        assert history(chat(new, reducer), thread(name)) == history(chat(old, reducer), thread(name))
    resume = Command(resume="yes")
    assert review(new).invoke(resume, thread("review")) == review(old).invoke(resume, thread("review"))
    assert cli("verify").exit_code == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE writes SET type = 'pickle'", "pickled or encrypted"),
        ("UPDATE checkpoints SET checkpoint = x'c1'", "is damaged"),
        ("UPDATE checkpoints SET checkpoint = x'01'", "is damaged"),
        ("UPDATE checkpoints SET metadata = '{'", "is damaged"),
        ("DROP TABLE checkpoints", "cannot be read as a SqliteSaver database"),
    ],
)
def test_a_database_that_cannot_be_read_is_refused(source, sqlite_url, damage, message):
    old, path = source
    chat(old).invoke({"messages": []}, thread())
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(damage)
    result = run_command(sqlite_url, "migrate", path)
    assert result.exit_code == 2 and message in result.stderr
