"""Verifying a bundle, with no ledger and no secret."""

import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence

import anyio
from msgspec import DecodeError, json

from blobstore import Digest
from ledger.errors import IntegrityError, InvalidInputError
from ledger.files.paths import is_safe_name
from ledger.log.events import KeyDeclared, Logged, NodeAdded
from ledger.log.ids import format_id, is_stream
from ledger.log.keys import DeclaredKey
from ledger.log.signed_notes import Checkpoint, VerifierKey, open_checkpoint, open_note, unchecked_checkpoint
from ledger.tasks.tree import TaskTree
from ledger.verify.bundle import format
from ledger.verify.bundle.reading import ShownBlobs, ShownLog, open_bundle, read_blobs, read_log, read_note
from ledger.verify.report import ALWAYS_UNPROVED, VerifyReport
from ledger.verify.trust import (
    Trusted,
    declared_key,
    gap_note,
    given_checkpoint,
    judge_chain,
    judge_key,
    report_unknown_event,
    tells_of_gaps,
)
from ledger.verify.witnesses.judging import WitnessCheck, Witnesses

_MOST_LISTED = 50


def _signed_statement(
    archive: zipfile.ZipFile, log: ShownLog, key: VerifierKey, report: VerifyReport
) -> format.Statement | None:
    note = read_note(archive, format.CHECKPOINT)
    statement_note = read_note(archive, format.STATEMENT)
    try:
        checkpoint = open_checkpoint(note, [key])
        text, _ = open_note(statement_note, [key])
    except IntegrityError as error:
        report.add("signature", f"its checkpoint or statement cannot be trusted: {error}")
        return None
    if not text.startswith(format.HEADING):
        report.add("signature", "what is signed is not the statement of a bundle, or is of a newer format")
        return None
    statement = json.decode(text.removeprefix(format.HEADING), type=format.Statement)
    if checkpoint != Checkpoint(key.name, log.frontier.size, log.frontier.root):
        report.add("signature", "its events and proofs do not lead to the signed checkpoint")
    elif statement.checkpoint != checkpoint.text:
        report.add("signature", "its statement was made for another checkpoint")
    else:
        if statement.log_sha256 != log.sha256:
            report.add("event", "it does not show the events that its statement was signed for")
        report.key, report.checkpoint = str(key), note
        return statement
    return None


def _cosigned_notes(archive: zipfile.ZipFile) -> dict[str, str]:
    """Read them before the statement is checked, since the log is read only once. Each has its own signature."""
    text = read_note(archive, format.STATEMENT).removeprefix(format.HEADING).partition("\n")[0]
    try:
        return json.decode(text, type=format.Statement).cosigned
    except DecodeError:
        return {}  # Checking the statement will say what is wrong with it.


def _trees(statement: format.Statement, events: Sequence[Logged], report: VerifyReport) -> dict[str, TaskTree]:
    """Fold each task that is whole from its start to its stated end."""
    by_task: dict[str, list[Logged]] = {}
    for logged in events:
        by_task.setdefault(format_id(logged.event.task), []).append(logged)
    trees = {}
    for end in statement.tasks:
        own = by_task.get(end.task, [])
        gap = next((due for due, (_, event) in enumerate(own) if event.position != due), len(own))
        if not own or gap != len(own) or (gap, own[-1].seq) != (end.events, end.last):
            message = f"the statement gives it {end.events} events, and the bundle has only the first {gap} in order"
            report.add("event", message, task=end.task)
            continue
        trees[end.task] = tree = TaskTree(own[0])
        for logged in own[1:]:
            tree.apply(logged)
    return trees


def _check_blobs(
    archive: zipfile.ZipFile,
    statement: format.Statement,
    events: Sequence[Logged],
    names: dict[str, str],
    report: VerifyReport,
) -> ShownBlobs:
    wanted = [
        (logged, role, digest)
        for logged in events
        for role, digest in logged.event.blobs.items()
        if (role != "sealed" if format_id(logged.event.task) in names else role in format.LINEAGE_ROLES)
    ]
    blobs = read_blobs(archive, statement.blob_bytes, {d for _, role, d in wanted if role in ("input", "output")})
    referred: set[Digest] = set()
    walked: set[Digest] = set()

    def faults(root: Digest, is_folder: bool) -> Iterator[str]:
        waiting = [(root, is_folder)]
        while waiting:
            digest, is_folder = waiting.pop()
            referred.add(digest)
            if digest not in (blobs.folders if is_folder else blobs.sound):
                yield f"blob {digest.hex()} is {'damaged' if digest in blobs.damaged else 'missing'}"
            elif is_folder and digest not in walked:
                walked.add(digest)
                folder = blobs.folders[digest]
                yield from (f"a file has the unsafe name {name!r}" for name in folder if not is_safe_name(name))
                waiting += [(entry.digest, entry.is_folder) for entry in folder.values()]

    for (seq, event), role, digest in wanted:
        task = names.get(format_id(event.task))
        for fault in faults(digest, role == "snapshot"):
            report.add("blob", f"its {role}: {fault}", seq, task)
        stated = event.fingerprint(role)
        if role in ("input", "output") and blobs.sound.get(digest, stated) != stated:
            report.add("fingerprint", f"its {role} does not have the fingerprint on record", seq, task)
    if extra := len((blobs.sound.keys() | blobs.damaged) - referred):
        report.add("blob", f"it has {extra} blobs that no event refers to")
    report.blobs = len(blobs.sound)
    return blobs


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + f" and {len(items) - _MOST_LISTED} more" * (len(items) > _MOST_LISTED)


def _notes(statement: format.Statement, log: ShownLog, trees: dict[str, TaskTree], blobs: ShownBlobs) -> Iterator[str]:
    for tree in trees.values():
        calls = [f"{getattr(event.body, 'name', '')} ({format_id(call)})" for call, (_, event) in tree.pending.items()]
        if calls:
            yield f"Unfinished calls in {tree.started.name}, of unknown outcome: {_listed(calls)}."
        if earlier := tree.started.replaces:
            yield f"{tree.started.name} was started afresh, and its earlier tree {format_id(earlier)} is not here."
    kinds = Counter(kind.decode() for kind, _ in log.masks | blobs.masks)
    if masks := [f"{count} {kind}" for kind, count in sorted(kinds.items())]:
        yield f"Masked values, whose originals are not here: {_listed(masks)}."
    yield from (gap_note(logged) for logged in log.events if tells_of_gaps(logged.event))
    added = [event for _, event in log.events if isinstance(event.body, NodeAdded)]
    if count := sum(format_id(event.task) not in trees for event in added):
        yield f"It also has {count} node{'s' * (count != 1)} of other tasks, on whose output it relies."
    calls_shown = [event.body for event in added if isinstance(event.body, NodeAdded)]
    present = {call.id for call in calls_shown} | {tree.root.id for tree in trees.values()}
    if absent := sorted({format_id(used) for call in calls_shown for used in call.uses if used not in present}):
        yield f"It uses nodes that are not here, and were erased, left out or never recorded: {_listed(absent)}."
    if statement.erased_tasks:
        yield f"The ledger had erased {statement.erased_tasks} other task{'s' * (statement.erased_tasks != 1)}."


def _judge_anchor(note: str, log: ShownLog, chain: Sequence[DeclaredKey], report: VerifyReport) -> None:
    try:
        anchor = open_checkpoint(note, [declared.key for declared in chain])
    except IntegrityError as error:
        report.add("checkpoint", f"the given checkpoint is not this log's: {error}")
        return
    if anchor.size > log.frontier.size:
        problem = f"it was made at {log.frontier.size} events, before the given checkpoint of {anchor.size}"
    elif anchor.size not in log.roots:
        problem = "it has no proof for the given checkpoint: ask for one made with `bundle --checkpoint`"
    elif log.roots[anchor.size] != anchor.root:
        problem = f"the first {anchor.size} events are not those of the given checkpoint"
    else:
        report.proved.append(f"Its log extends the given checkpoint, of {anchor.size} events.")
        return
    report.add("checkpoint", problem)


def _check(
    archive: zipfile.ZipFile, key: VerifierKey | None, anchor: str | None, witnesses: WitnessCheck, report: VerifyReport
) -> None:
    witnesses.take(_cosigned_notes(archive))
    log = read_log(archive, witnesses.sizes | ({unchecked_checkpoint(anchor).size} if anchor else set()))
    report.events = sum(not is_stream(event.task) for _, event in log.events)
    chain: list[DeclaredKey] = []
    for logged in log.events:
        if isinstance(logged.event.body, KeyDeclared):
            chain.append(declared_key(logged, logged.event.body, len(chain)))
    if not chain or chain[0].at != 0:
        report.add("key", "its log does not begin by declaring a key", 0)
        return
    statement = _signed_statement(archive, log, chain[-1].key, report)
    judge_chain(report, chain, log.roots)
    judge_key(report, chain, Trusted(key, "the given key") if key else None)
    if log.too_new:
        if report.ok:
            raise log.too_new[1]
        report_unknown_event(report, log.too_new[0])
    if statement is None or log.too_new or report.found("key", "signature"):
        return  # Nothing that an untrusted signer packed is worth expanding.
    trees = _trees(statement, log.events, report)
    if anchor:
        _judge_anchor(anchor, log, chain, report)
    witnessed = witnesses.judge(report, chain, log.roots, log.frontier.size)
    names = {end.task: trees[end.task].started.name if end.task in trees else end.task for end in statement.tasks}
    blobs = _check_blobs(archive, statement, log.events, names, report)
    report.notes += _notes(statement, log, trees, blobs)
    if not report.found("event"):
        report.proved.append(f"Its events are in the tree of {log.frontier.size} that {chain[-1].key.name} signed.")
        report.proved += [
            f"Task {names[end.task]} has {end.events} events with no gap, and the key states that it had no more."
            for end in statement.tasks
        ]
    if not report.found("blob", "fingerprint", "event"):
        report.proved.append("Every value and file of these tasks is present, whole, and has its recorded fingerprint.")
    report.not_proved.append(
        f"That the tasks ended there, or have not gone on since {statement.time}: only the key's holder says so."
    )
    unwitnessed = [names[end.task] for end in statement.tasks if end.last >= witnessed]
    if not unwitnessed:
        report.proved.append("A witness that you trust vouches for every event of these tasks.")
    elif not anchor:
        report.not_proved.append(
            f"That the key's holder did not rewrite {_listed(unwitnessed)}: "
            "only a witness or a checkpoint kept elsewhere can show that."
        )


def verify_bundle(
    source: format.BundleFile, *, key: str | None = None, checkpoint: str | None = None, witness: Witnesses = ()
) -> VerifyReport:
    """Check a bundle, given as a path or an open binary file.

    `key` is a verifier key that you trust, and `checkpoint` a signed note that the bundle's log has to extend.
    `witness` is the key of one or more witnesses that you trust, whose cosignatures the bundle must have.
    """
    trusted = None if key is None else VerifierKey.parse(key)
    anchor = None if checkpoint is None else given_checkpoint(checkpoint)
    report, witnesses = VerifyReport(), WitnessCheck(witness)
    if any(witnesses.trusted.values()):
        raise InvalidInputError("a bundle is checked offline, so give the witness's key without a URL")
    try:
        with open_bundle(source) as archive:
            _check(archive, trusted, anchor, witnesses, report)
    except IntegrityError as error:
        report.add("storage", str(error))
    report.not_proved.append(ALWAYS_UNPROVED)
    return report


async def verify_bundle_async(
    source: format.BundleFile, *, key: str | None = None, checkpoint: str | None = None, witness: Witnesses = ()
) -> VerifyReport:
    """Like `verify_bundle`, on a worker thread."""
    return await anyio.to_thread.run_sync(
        lambda: verify_bundle(source, key=key, checkpoint=checkpoint, witness=witness)
    )
