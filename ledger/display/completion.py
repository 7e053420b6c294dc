"""Completion of `/trace`, for any prompt_toolkit prompt."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from itertools import islice

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from ledger.bridge import run_blocking
from ledger.display.request import COMMAND_NAMES, FORMS
from ledger.display.visualize import AnyTrace, async_trace
from ledger.errors import LedgerError
from ledger.tasks.tree import TaskTree
from ledger.tasks.unsettled import is_question
from ledger.values.display import one_line

_MOST_NODES = 50


class TraceCompleter(Completer):
    """Offers the command, its forms and the task's nodes, newest first. `commands` adds other commands to offer."""

    def __init__(self, trace: AnyTrace, commands: Mapping[str, str] | None = None) -> None:
        self._task = async_trace(trace).task
        self._commands = {COMMAND_NAMES[0]: "look at the task", **(commands or {})}

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> list[Completion]:
        return run_blocking(self._complete(document.text_before_cursor))

    async def get_completions_async(
        self, document: Document, complete_event: CompleteEvent
    ) -> AsyncGenerator[Completion, None]:
        for completion in await self._complete(document.text_before_cursor):
            yield completion

    async def _complete(self, line: str) -> list[Completion]:
        words = line.split()
        typed = words.pop() if line[-1:].strip() else ""
        if words and words[0] not in COMMAND_NAMES:
            return []
        forms = {form: meaning for form, (_, meaning) in FORMS.items()}
        keywords = self._commands if not words else forms if len(words) == 1 else {}
        offers = [(word, meaning) for word, meaning in keywords.items() if word.startswith(typed)]
        if len(words) == 1 or (len(words) == 2 and words[1] in FORMS and words[1] != "root"):
            try:
                tree = await self._task.tree()
            except LedgerError:  # Running the command will say why; a keystroke should not.
                return []
            offers += islice(_nodes(tree, typed, questions_only=words[-1] == "fork"), _MOST_NODES)
        return [Completion(word, -len(typed), display_meta=meaning) for word, meaning in offers]


def _nodes(tree: TaskTree, typed: str, *, questions_only: bool) -> Iterator[tuple[str, str]]:
    for node in reversed(tree.nodes[1:]):
        label = node.label
        matches = label.startswith((typed, f"node_{typed}")) or str(node.call.number) == typed
        if matches and (not questions_only or is_question(node)):
            yield label, one_line(node.call.name, 40)
