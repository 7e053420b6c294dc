"""Which added files are deleted ones under a new name."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ledger.files.lines import MAX_TEXT_BYTES, split_lines
from ledger.files.paths import base_name
from ledger.files.tree import Entry, EntryChange, Trees

_MIN_SIMILARITY = 50
_COMMON_LINE = 16  # A line in more deleted files than this does not point to any of them.
_CANDIDATES = 4


class Rename(NamedTuple):
    old_path: bytes
    similarity: int
    """The percentage of the larger file's bytes that lie in lines which both have."""


async def find_renames(trees: Trees, changes: Sequence[EntryChange]) -> dict[bytes, Rename]:
    """Renames by new path. Each file is used once, best match first; empty files are never paired."""
    deleted = {path: old for path, old, new in changes if old and old.size and (not new or new.is_folder)}
    added = {path: new for path, old, new in changes if new and new.size and (not old or old.is_folder)}
    renames = _pair_identical(deleted, added)
    deleted, added = (
        {path: entry for path, entry in side.items() if entry.is_file and entry.size <= MAX_TEXT_BYTES}
        for side in (deleted, added)
    )
    if deleted and added:
        taken = set()
        for _, _, new_path, rename in sorted(await _similar_pairs(trees, deleted, added)):
            if new_path not in renames and rename.old_path not in taken:
                renames[new_path] = rename
                taken.add(rename.old_path)
    return renames


def _pair_identical(deleted: dict[bytes, Entry], added: dict[bytes, Entry]) -> dict[bytes, Rename]:
    """Take the pairs with equal content out of both sides, those that keep their name first."""
    renames = {}
    for keeps_name in (True, False):
        sources = defaultdict(list)
        for path, entry in reversed(deleted.items()):
            sources[entry.digest, entry.is_link, base_name(path) if keeps_name else b""].append(path)
        for path, entry in list(added.items()):
            if same := sources.get((entry.digest, entry.is_link, base_name(path) if keeps_name else b"")):
                renames[path] = Rename(old_path := same.pop(), 100)
                del deleted[old_path], added[path]
    return renames


def _line_weights(content: bytes) -> dict[int, int]:
    """Bytes by hash of line. Line endings are left out, so that converting them does not hide a rename."""
    counts = Counter(split_lines(content.replace(b"\r\n", b"\n")))
    return {hash(line): len(line) * count for line, count in counts.items()}


async def _similar_pairs(
    trees: Trees, deleted: Mapping[bytes, Entry], added: Mapping[bytes, Entry]
) -> list[tuple[int, bool, bytes, Rename]]:
    """Score, as sort keys, only the pairs that share rare lines: the work stays linear when a whole tree moves."""
    old_paths, new_paths = list(deleted), iter(added)
    old_weights = [_line_weights(content) async for content in trees.contents(list(deleted.values()))]
    old_sizes = [sum(weights.values()) for weights in old_weights]
    holders: defaultdict[int, list[int]] = defaultdict(list)
    for index, weights in enumerate(old_weights):
        for line in weights:
            holders[line].append(index)
    pairs = []
    async for content in trees.contents(list(added.values())):
        path, weights = next(new_paths), _line_weights(content)
        votes: Counter[int] = Counter()
        for line, weight in weights.items():
            if len(sharing := holders.get(line, ())) <= _COMMON_LINE:
                for index in sharing:
                    votes[index] += weight
        for index, _ in votes.most_common(_CANDIDATES):
            shared = sum(min(weight, old_weights[index].get(line, 0)) for line, weight in weights.items())
            similarity = min(99, 100 * shared // max(old_sizes[index], sum(weights.values())))
            if similarity >= _MIN_SIMILARITY:
                rename = Rename(old_paths[index], similarity)
                pairs.append((-similarity, base_name(path) != base_name(rename.old_path), path, rename))
    return pairs
