"""A task's lineage as a Mermaid or Graphviz graph."""

import re
from collections.abc import Iterator

from ledger.formats.writers.rows import ExportRow

_LABEL_CHARACTERS = 60
_MERMAID_SPECIAL = re.compile(r"[^\w .,:/()-]")
_MERMAID_ARROWS = {"parent": "-->", "merges": "==>|merges|", "calls": "-.->|calls|", "used by": "-.->|used by|"}
_DOT_STYLES = {"parent": "", "merges": "bold", "calls": "dotted", "used by": "dashed"}


def mermaid(rows: list[ExportRow], head: str) -> Iterator[str]:
    """`rows` are the task's nodes, followed by the nodes of other tasks that they use."""
    yield "flowchart TD\n"
    for index, row in enumerate(rows):
        lines = (_MERMAID_SPECIAL.sub(lambda found: f"#{ord(found[0])};", line) for line in _label(row, rows[0]))
        yield f'    n{index}["{"<br/>".join(lines)}"]\n'
        if row.id == head:
            yield f"    style n{index} stroke-width:4px\n"
    for source, target, relation in _edges(rows):
        yield f"    n{source} {_MERMAID_ARROWS[relation]} n{target}\n"


def graphviz(rows: list[ExportRow], head: str) -> Iterator[str]:
    yield f'digraph "{_dot_text(rows[0].task_id)}" {{\n    node [shape=box, style=rounded];\n'
    for index, row in enumerate(rows):
        label = "\\n".join(map(_dot_text, _label(row, rows[0])))
        yield f'    n{index} [label="{label}"{", penwidth=3" if row.id == head else ""}];\n'
    for source, target, relation in _edges(rows):
        style = _DOT_STYLES[relation] and f' [style={_DOT_STYLES[relation]}, label="{relation}"]'
        yield f"    n{source} -> n{target}{style};\n"
    yield "}\n"


def _label(row: ExportRow, root: ExportRow) -> list[str]:
    place = row.node_id if row.task_id == root.task_id else f"{row.task_id}:{row.node_id}"
    lines = [place, row.task_id if row.parent is None else row.name]
    if row.parent is not None:
        lines.append(row.kind if row.status == "completed" else f"{row.kind}, {row.status}")
    lines += ["result set afterwards"] * row.is_result_changed
    return [_printable(line[:_LABEL_CHARACTERS]) for line in lines]


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else " " for character in line)


def _dot_text(line: str) -> str:
    return _printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def _edges(rows: list[ExportRow]) -> Iterator[tuple[int, int, str]]:
    """Yield each arrow: the positions in `rows` of its source and its target, and their relation."""
    index = {row.id: position for position, row in enumerate(rows)}
    for position, row in enumerate(rows):
        before = rows[index[row.parent]] if row.parent in index else None
        # One arrow into each run of calls is enough to show whose they are.
        enters = before is None or row.caller not in (before.id, before.caller)
        sources = [(row.parent, "parent"), (row.merged, "merges"), (row.caller if enters else None, "calls")]
        for source, relation in [*sources, *((used, "used by") for used in row.uses)]:
            if source in index:
                yield index[source], position, relation
