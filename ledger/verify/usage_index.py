"""Comparing the tables of facts, scores and summaries with the log, a few tasks at a time."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from blobstore.sql import Row, Session
from ledger.errors import IntegrityError
from ledger.log.events import Erased
from ledger.log.ids import ERASURES
from ledger.log.log import Log
from ledger.search.text_index import BLOCK
from ledger.usage.facts import Fact
from ledger.usage.fold import Changes
from ledger.usage.index import Backlog, read_mark, read_prices
from ledger.usage.stats import summarise
from ledger.verify.leftovers import erasures_finished
from ledger.verify.report import REBUILD_ADVICE, VerifyReport

_EVENTS_AT_ONCE = 4 * BLOCK


async def check_usage_index(view: Log, report: VerifyReport) -> None:
    """Add to `report` the first way in which what a reader would get differs from a log that was found sound."""
    try:
        await _check(view)
    except IntegrityError as error:
        report.add("projection", f"{str(error).partition('; run')[0]}{REBUILD_ADVICE}")


async def _check(view: Log) -> None:
    def look(session: Session) -> tuple[int, Backlog, list[Row]]:
        view.state.refresh(session)
        tasks = dict[int, int](session.execute("SELECT id, events FROM tasks"))
        tasks |= {row.id: row.events for row in view.state.index.tasks.values()}
        return view.state.size, Backlog(read_mark(session), read_prices(view, session)), sorted(tasks.items())

    if not (await view.database.read(read_mark)).prices:
        return
    size, backlog, tasks = await view.database.read(look)
    if not backlog.changes.stored:
        return  # They were made with other prices, so the next reader discards them.
    if not 0 <= backlog.stop <= size:
        raise IntegrityError("the index of usage has an impossible watermark")
    await backlog.extend(view, size)
    batch, events = list[int](), 0
    for number, count in tasks:
        batch.append(number)
        if (events := events + count) >= _EVENTS_AT_ONCE or number == tasks[-1][0]:
            await _check_tasks(view, backlog, batch)
            batch, events = [], 0
    await view.read(partial(_check_rest, view, backlog))


async def _check_tasks(view: Log, backlog: Backlog, numbers: Sequence[int]) -> None:
    def living(session: Session) -> dict[int, list[int]]:
        index = view.state.index
        return {number: index.events_of(session, number) for number in set(numbers) - {*index.erased.values()}}

    fresh, tasks = Changes(stored=False), await view.read(living)
    indexes = sorted(seq for seqs in tasks.values() for seq in seqs)
    for start in range(0, len(indexes), BLOCK):
        await fresh.fold(view, indexes[start : start + BLOCK], backlog.prices)

    def compare(session: Session) -> None:
        held = backlog.changes.facts_with(session, "task", tasks.keys())
        if _reported(held) != _reported(fresh.facts):
            raise IntegrityError("the index of usage has a model, tokens or a cost that differs from the log")
        scores = {row[:3]: row[3] for row in session.execute_in("SELECT * FROM scores WHERE seq IN (?)", indexes)}
        own = set(indexes)
        if scores | {key: value for key, value in backlog.changes.scores.items() if key[0] in own} != fresh.scores:
            raise IntegrityError("the index of usage has scores that differ from the log")
        for fact in held.values():
            backlog.changes.touch(fact)
        if backlog.changes.count(session, view):
            raise IntegrityError("the index of usage is wrong about which record of a request counts")

    await view.read(compare)


def _reported(facts: dict[int, Fact]) -> dict[int, Fact]:
    return {seq: replace(fact, repeats=0) for seq, fact in facts.items() if not fact.is_blank}


def _check_rest(view: Log, backlog: Backlog, session: Session) -> None:
    # The rows of an erased task stay until it is purged. Any other row of no task could take a request from a node.
    index = view.state.index
    stream, recent = index.task(session, ERASURES), {row.id for row in index.tasks.values()}
    erasures = view.events_at(
        session, index.events_of(session, stream.id, erasures_finished(session) - 1) if stream else []
    )
    unpurged = {leaf for _, event in erasures if isinstance(event.body, Erased) for leaf in event.body.leaves}
    strays = session.execute(
        "SELECT seq, task FROM facts f WHERE NOT EXISTS (SELECT 1 FROM tasks t WHERE t.id = f.task)"
    )
    if any(task not in recent and seq not in unpurged for seq, task in strays):
        raise IntegrityError("the index of usage has a row that the log does not explain")
    for (block,) in session.execute("SELECT block FROM summaries"):
        if block not in backlog.changes.blocks:
            (row,) = session.execute("SELECT * FROM summaries WHERE block = ?", [block])
            if type(block) is not int or row != summarise(session, block, lambda _: None):
                raise IntegrityError("the index of usage has totals that differ from the log")
