"""Recording summaries of a history, and finding the ones that still hold.

A summary is attached to the node of the last action that it covers, so every branch below can use it. The attachment's
name holds a hash of the actions covered: when one of them changes, no history matches the name any more.
"""

from typing import NamedTuple

from blake3 import blake3

from blobstore import Digest
from ledger.tasks.change import Change
from ledger.tasks.compression import ActionCompressor, summary_record
from ledger.tasks.models import ActionRecord
from ledger.tasks.task import Task
from ledger.tasks.tree import Node
from ledger.tasks.views import action_history
from ledger.values import token_ids, unmask_bytes

_PREFIX = "summary/"
"""Followed by the hash, a slash, and the `max_tokens` that the summary was made for."""
_FIRST_READ = 32


class _Summary(NamedTuple):
    covers: int
    max_tokens: int
    value: Digest


class _Step(NamedTuple):
    node: Node
    position: int
    """Among the node's actions."""
    prefix: str
    """A hash of the history up to and including this action."""


class _History:
    """The actions on a path as they are now. Their values are read only when they are needed."""

    def __init__(self, node: Node) -> None:
        self.steps: list[_Step] = []
        running = blake3()
        for step in node.path():
            own = [step.id + b"i" + step.blobs.get("input", b"") + b"o" + step.blobs.get("output", b"")]
            for position, action in enumerate([*(own if step.parent or "input" in step.blobs else ()), *step.actions]):
                self.steps.append(_Step(step, position, running.update(action).hexdigest(16)))

    async def read(self, task: Task, start: int, stop: int | None = None) -> list[ActionRecord]:
        steps = self.steps[start:stop]
        nodes = list(dict.fromkeys(step.node for step in steps))
        actions = dict(zip(nodes, await action_history(task, nodes), strict=True))
        return [actions[step.node][step.position] for step in steps]

    def summaries(self) -> tuple[list[_Summary], list[tuple[Node, str]]]:
        """Return the summaries that hold, and the attachments whose history has changed under them."""
        noted = [(covers, step) for covers, step in enumerate(self.steps, 1) if step.node.attachments]
        covered = {step.prefix: covers for covers, step in noted}
        valid, stale = [], []
        for node in dict.fromkeys(step.node for _, step in noted):
            for name, value in node.attachments.items():
                if name.startswith(_PREFIX):
                    _, prefix, max_tokens = name.split("/")
                    if prefix in covered:
                        valid.append(_Summary(covered[prefix], int(max_tokens), value))
                    else:
                        stale.append((node, name))
        return valid, stale


async def compressed_history(
    task: Task, node: Node, compressor: ActionCompressor, max_tokens: int
) -> list[ActionRecord]:
    history = _History(node)
    total, (summaries, stale) = len(history.steps), history.summaries()
    start = max(total - _FIRST_READ, 0)
    tail = await history.read(task, start)
    while compressor.fits(tail, max_tokens):
        if not start:
            return tail
        start, stop = max(start - len(tail), 0), start
        tail = await history.read(task, start, stop) + tail
    cut = total - compressor.count_recent(tail, max_tokens)
    recent = tail[cut - start :]
    room = compressor.summary_room(cut, recent, max_tokens)

    # The model sees masked actions. It could reword a secret so that no rule would find it in the stored summary.
    masked = Task(task.storage, task.id, task.name, node.id, reveal=False)
    usable = (summary for summary in summaries if summary.covers <= cut and summary.max_tokens >= max_tokens)
    covers, text = 0, ""
    if best := max(usable, key=lambda summary: (summary.covers, -summary.max_tokens), default=None):
        covers, text = best.covers, await task.value(best.value)
        shown = await _reveal(task, text)
        if (covers, best.max_tokens) == (cut, max_tokens):
            return compressor.assemble(shown, cut, recent, max_tokens)
        reused = [summary_record(shown, covers), *tail[covers - start :]]
        if covers >= start and compressor.fits(reused, max_tokens):
            return reused

    task.storage.require_rules()  # Before paying for a summary that could not be recorded.
    text = await compressor.summarise(await history.read(masked, covers, cut), room, text)
    result = compressor.assemble(await _reveal(task, text), cut, recent, max_tokens)
    change, last = Change(task), history.steps[cut - 1]
    for holder, name in stale:
        change.attach(holder.id, name)
    change.attach(last.node.id, f"{_PREFIX}{last.prefix}/{max_tokens}", text)
    await change.commit()
    return result


async def _reveal(task: Task, text: str) -> str:
    """Put back the originals of the tokens that the model copied. It may also have garbled some."""
    data = text.encode("utf-8", "replace")
    if not task.reveal or task.storage.keys is None or not (ids := token_ids(data)):
        return text
    originals = await task.originals()
    return unmask_bytes(data, {id: originals.get(id, b"[masked]") for id in ids}).decode("utf-8", "replace")
