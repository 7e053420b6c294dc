"""A paid request counts once. Each rule looks at a group of records, and names those that repeat another.

A rule sees only the records that the rules before it left, so every request keeps one. No rule depends on the order in
which records arrived.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ledger.log.ids import NodeId
from ledger.log.rows import NodeRow
from ledger.usage.facts import Fact

DEEPEST = 64
"""How many callers are followed upwards. It also ends a loop of them."""
_ANY_COUNT = 2**62

Callers = Mapping[NodeId, NodeRow]
"""The nodes that the records ran inside, and those that these did."""
_Weight = tuple[int, bool]


class Around(NamedTuple):
    """What the rules may ask about the records' surroundings."""

    callers: Callers
    headers: Callable[[int], Sequence[bytes | None]]
    """The fingerprints of the headers that a Codex task opens with: its own, then those of the threads it forked."""


def _callers_of(fact: Fact, callers: Callers) -> Iterator[NodeRow]:
    caller = fact.origin.caller
    for _ in range(DEEPEST):
        if caller is None or (row := callers.get(caller)) is None or row.seq == fact.seq or row.task != fact.task:
            return
        yield row
        caller = row.caller


def _may_be_one(a: Fact, b: Fact) -> bool:
    return a.origin.response is None or b.origin.response is None or a.origin.response == b.origin.response


def _weight(fact: Fact) -> _Weight:
    """Of two reports of a request, the fuller one counts. One that knows the answer was free knows best."""
    origin = fact.origin
    return _ANY_COUNT if origin.from_cache or origin.repeated else fact.tokens, origin.stated_cost is not None


def _layers(task: Sequence[Fact], around: Around) -> set[int]:
    """A framework's model call holds its client's. The inner ones count, unless the outer one reports more.

    A record that its door marked as repeated never counts.
    """
    models, callers = {fact.seq: fact for fact in task if fact.origin.is_model}, around.callers
    inner = defaultdict[int, list[Fact]](list)
    depths = {}
    for fact in models.values():
        above = list(_callers_of(fact, callers)) if fact.origin.caller else []
        depths[fact.seq] = len(above)
        # A model call inside a tool or an agent is another request, even if a model asked for the tool.
        outer = models.get(next((row.seq for row in above if row.kind != "step"), -1))
        if outer and _may_be_one(outer, fact):
            inner[outer.seq].append(fact)
    repeats = {fact.seq for fact in task if fact.origin.repeated}
    counted: dict[int, list[Fact]] = {}
    for seq in sorted(inner, key=lambda seq: (-depths[seq], seq)):
        below = [each for fact in inner[seq] for each in counted.get(fact.seq, [fact]) if each.seq != seq]
        tokens, stated = zip(*map(_weight, below), strict=True) if below else ((), ())
        outer_counts = not below or _weight(models[seq]) > (sum(tokens), any(stated))
        counted[seq] = [models[seq]] if outer_counts else below
        repeats.update([each.seq for each in below] if outer_counts else [seq])
    return repeats | _sums([fact for fact in task if fact.tokens and fact.seq not in repeats], callers)


def _sums(paying: Sequence[Fact], callers: Callers) -> set[int]:
    """An agent or a skill often reports just what the model calls inside it used."""
    inside = Counter[int]()
    for fact in paying:
        if fact.origin.is_model and fact.origin.caller:
            inside.update({row.seq: fact.tokens for row in _callers_of(fact, callers)})
    return {
        fact.seq
        for fact in paying
        if inside[fact.seq] == fact.tokens and not (fact.origin.is_model and fact.origin.response)
    }


def _twins(alike: Sequence[Fact], _: Around) -> set[int]:
    """A callback is not the caller of the wrapped client that it watches. But it spans it, with the same counts.

    In the same way a checkpoint of release 0.1.0 spans the callback of that release, which kept no ids.
    """
    callbacks = [fact for fact in alike if not fact.origin.is_wrapped]
    return _spanning(callbacks, [fact for fact in alike if fact.origin.is_wrapped]) | _spanning(
        [fact for fact in callbacks if fact.origin.is_checkpoint], [fact for fact in callbacks if not fact.origin.reply]
    )


def _spanning(outer: Sequence[Fact], inner: Sequence[Fact]) -> set[int]:
    calls = sorted((fact for fact in inner if fact.origin.is_model), key=lambda fact: fact.origin.started)
    starts = [fact.origin.started for fact in calls]

    def watches(fact: Fact) -> bool:
        during = range(bisect_left(starts, fact.origin.started), bisect_left(starts, fact.origin.ended))
        return any(calls[at].origin.ended <= fact.origin.ended and _may_be_one(fact, calls[at]) for at in during)

    return {fact.seq for fact in outer if calls and watches(fact)}


def _copies(same: Sequence[Fact], _: Around) -> set[int]:
    """Of the records of one reply, the fullest and then the earliest counts. So does each that was seen to leave."""

    def rank(fact: Fact) -> tuple[object, ...]:
        origin = fact.origin
        return -fact.tokens, origin.stated_cost is None, fact.untimed, origin.ended, fact.seq

    ranked = sorted(same, key=rank)
    sent = {fact.origin.started: fact.seq for fact in reversed(ranked) if fact.origin.is_wrapped}
    return {fact.seq for fact in same}.difference(sent.values() or [ranked[0].seq])


def _former_copies(alike: Sequence[Fact], around: Around) -> set[int]:
    """Find copies where release 0.1.0 imported a record. Equal counts show one only in a thread and its fork."""
    if all(fact.origin.response for fact in alike):
        return set()
    if alike[0].origin.claude_request:
        return _copies(alike, around)
    headers = {fact.task: around.headers(fact.task) for fact in alike}
    threads = defaultdict[bytes | None, list[Fact]](list)
    for fact in alike:
        if headers[fact.task]:
            threads[headers[fact.task][0]].append(fact)
    return {
        fact.seq
        for fact in alike
        for header in headers[fact.task][1:]
        for source in threads[header]
        if len(headers[source.task]) < len(headers[fact.task]) and _may_be_one(fact, source)
    }


RULES: tuple[tuple[str, Callable[[Sequence[Fact], Around], set[int]]], ...] = (
    ("task", _layers),
    ("twin", _twins),
    ("request", _copies),
    ("former", _former_copies),
)
"""In order: the column whose value makes a group, and the rule for such a group."""


def recount(number: int, group: Sequence[Fact], around: Around) -> list[Fact]:
    """Apply the rule with this number, counted from 1, to one group. Return the facts that it changed."""
    running = [fact for fact in group if not 0 < fact.repeats < number]
    repeats = RULES[number - 1][1](running, around) if len(running) > 1 or number == 1 else set()
    changed = [fact for fact in running if (fact.seq in repeats) != (fact.repeats == number)]
    for fact in changed:
        fact.repeats = number if fact.seq in repeats else 0
    return changed
