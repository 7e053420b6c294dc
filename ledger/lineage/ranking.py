"""Sorting the differences of two runs into those that may be the origin, those that follow, and the harmless."""

from collections import defaultdict
from dataclasses import replace

from ledger.lineage.files import FILES
from ledger.lineage.findings import CODE, Finding
from ledger.lineage.flow import is_step, is_turn
from ledger.lineage.graph import Vertex
from ledger.lineage.pairing import Moment
from ledger.lineage.trails import MAX_LISTED
from ledger.tasks.tool_calls import ended_before


def _when(finding: Finding) -> Moment:
    """Any edit changes the hash of the source, so that counts only once the calls inside have been ruled out."""
    ours = finding.pair.ours
    is_at_start = set(finding.causes) - {CODE} or (ours and is_turn(ours.node))  # A turn comes before its tool calls.
    return finding.pair.started if is_at_start else finding.pair.ended


def _has_other_settings(finding: Finding) -> bool:
    return bool(set(finding.causes) - {"input", "name"})


def _accounting_for(first: Finding, later: list[Finding]) -> Finding:
    """Return the difference that explains the first, if one was placed after it. A call left out has no sure time."""
    theirs = first.pair.theirs
    for finding in later:
        pair = finding.pair
        # A caller that failed says more than the calls that it then left out.
        if first.pair.is_trailing and pair is first.pair.caller and "status" in finding.effects:
            return finding
        # The other run had made this call by then, and this run had not, whatever it was paired with afterwards.
        is_unmatched = pair.caller is first.pair.caller and (pair.ours is None or "input" in finding.causes)
        is_earlier = theirs and pair.theirs and not is_step(theirs.node) and ended_before(pair.theirs.node, theirs.node)
        if first.causes == ["input"] and is_unmatched and is_earlier:
            return Finding(replace(pair, ours=None, started=first.pair.started)) if pair.ours else finding
    return first


def _turns(findings: list[Finding]) -> dict[str, list[Finding]]:
    """Group the model calls by their name."""
    found = defaultdict[str, list[Finding]](list)
    for finding in findings:
        if finding.pair.ours and finding.pair.ours.node.call.kind == "model":
            found[finding.pair.ours.node.call.name].append(finding)
    return found


async def _first_with_a_cause(turns: list[Finding]) -> Finding | None:
    """A changed message is sent again at each later turn. Bisect, since reading them all would take quadratic time."""
    low, high, middle = 0, len(turns), len(turns) - 1  # Often not even the last has one.
    while low < high:
        await turns[middle].confirm("input")
        low, high = (low, middle) if turns[middle].causes else (middle + 1, high)
        middle = (low + high) // 2
    return turns[low] if low < len(turns) else None


class Ranking:
    """What the differences of two runs amount to. `await Ranking(findings, still_open).fill()`."""

    def __init__(self, findings: list[Finding], still_open: set[Vertex]) -> None:
        self._findings, self._still_open = sorted(findings, key=_when), still_open
        self.candidates: list[Finding] = []
        """The first difference that changed an outcome, and any others that came before one could follow from it."""
        self.harmless: list[Finding] = []
        """The differences before those, after which the call had the same outcome."""
        self.worth_listing: list[Finding] = []
        """All but those that follow from another input, or from a call inside."""
        self.has_rival = False
        """More than one difference may have been the origin."""

    async def fill(self) -> "Ranking":
        quiet, later = await self._split_at_the_first()
        self.harmless = await self._confirmed(quiet)
        if not later:
            self.worth_listing = self.harmless
            return self
        lead = _accounting_for(later[0], later)
        later = [lead, *(each for each in later if each is not lead)]
        first = await self._first_sent(later[0])
        self.candidates, self.worth_listing = [first], [*self.harmless, *[first] * (first not in self.harmless)]
        # The same input and another outcome may be the side effect of a call that seemed harmless.
        self.has_rival = any(each is not first for each in self.harmless) and not first.causes
        is_paired_by_position = first.pair.ours is not None and is_turn(first.pair.ours.node)
        is_doubtful = first.pair.is_uneven and (first.is_lone or "input" in first.causes) and not is_paired_by_position
        self.has_rival |= first.pair.is_parallel and first.effects == [FILES]  # A call beside it may have written them.
        self.has_rival |= is_doubtful
        await self._sort_the_later(later)
        return self

    async def _sort_the_later(self, later: list[Finding]) -> None:
        explained, files_differ, has_spread = {later[0].pair.caller}, bool(later[0].paths), False
        for finding in later[1:]:
            ours, causes = finding.pair.ours, set(finding.causes)
            is_carried_on = ours is not None and is_step(ours.node)
            is_set_up_alike = causes <= {"input", "name", CODE}
            is_explained = finding.is_lone or finding.pair in explained or files_differ or bool(causes - {CODE})
            follows = is_set_up_alike and (is_explained or (ours is not None and is_turn(ours.node)))
            # What follows from an earlier difference is not read, once that is known to have spread.
            if (follows and has_spread) or await self._matters(finding):
                explained.add(finding.pair.caller)
                files_differ |= bool(finding.paths)
                has_spread |= follows or is_carried_on
                self.has_rival |= not follows
                self.candidates += [finding] * (not has_spread and len(self.candidates) < MAX_LISTED)
                is_news = not follows or finding.is_lone or "name" in causes
            else:
                is_news = False
            self.worth_listing += [finding] * (is_news or _has_other_settings(finding))

    async def _matters(self, finding: Finding) -> bool:
        """Whether the outcome differs. A message has none: what it says is its effect."""
        await finding.confirm("output", "error")
        ours = finding.pair.ours
        if finding.is_lone or finding.effects or "name" in finding.causes:
            return True
        if ours and (ours in self._still_open or ours.node.call.kind == "message"):
            await finding.confirm("input")
            return bool(set(finding.causes) - {CODE})
        return False

    async def _split_at_the_first(self) -> tuple[list[Finding], list[Finding]]:
        """Return the differences before the first that matters, and the rest."""
        findings, first, quiet = self._findings, None, list[Finding]()
        for finding in findings:
            if first and _when(first) < _when(finding):
                break
            if not await self._matters(finding):
                quiet.append(finding)
                continue
            await finding.confirm("input")  # If that differs only in ids, the call's turn comes when it ends.
            first = min(first or finding, finding, key=_when)
        before = set(quiet)
        return quiet, sorted((each for each in findings if each not in before), key=_when)

    async def _confirmed(self, quiet: list[Finding]) -> list[Finding]:
        """Return those that differ in more than the ids of messages."""
        sent_again: set[Finding] = set()
        for turns in _turns(quiet).values():
            if any(turn.has_other_ids for turn in turns):
                sent_again |= set(turns) - {await _first_with_a_cause(turns)}
        found = [finding for finding in quiet if finding not in sent_again or _has_other_settings(finding)]
        for finding in found:
            await finding.confirm("input")
        return [finding for finding in found if finding.causes]

    async def _first_sent(self, finding: Finding) -> Finding:
        """A changed message may show only some turns later. The origin is the first model call that was sent it."""
        ours = finding.pair.ours
        for earlier in _turns(self.harmless).get(ours.node.call.name, [])[:1] if ours and finding.causes else ():
            changes = [[repr(each) for each in await turn.differences()] for turn in (earlier, finding)]
            if set(changes[0]) <= set(changes[1]):
                return earlier
        return finding
