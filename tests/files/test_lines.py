from random import Random

import pytest
from hypothesis import given, strategies as st
from rapidfuzz.distance import Indel

from ledger.files.diff3 import merge_text
from ledger.files.lines import diff_lines
from tests.files.support import edit, fresh_lines

texts = st.lists(st.sampled_from([b"a\n", b"b\n", b"c\n", b"\n", b"d\n", b"e\n"]), max_size=40)


def changed_lines(old, new):
    """Check that the hunks turn `old` into `new`, and count what they remove and add."""
    hunks, rebuilt, done = diff_lines(old, new), [], 0
    for hunk in hunks:
        assert hunk.old_start > done or hunk is hunks[0]
        rebuilt += old[done : hunk.old_start]
        assert len(rebuilt) == hunk.new_start
        rebuilt += new[hunk.new_start : hunk.new_end]
        done = hunk.old_end
    assert rebuilt + old[done:] == new
    return sum(hunk.old_end - hunk.old_start + hunk.new_end - hunk.new_start for hunk in hunks)


@given(texts, texts, st.sampled_from([[], [b"a"]]), st.sampled_from([[], [b"a"], [b"ab"]]))
def test_a_diff_is_right_and_shortest(old, new, old_end, new_end):
    old, new = old + old_end, new + new_end
    assert changed_lines(old, new) == Indel.distance(old, new)


def test_small_edits_among_repeated_lines_are_shortest():
    random = Random(1)
    for _ in range(1500):
        pool = fresh_lines(random.choice([2, 6, 60]))
        old = random.choices(pool, k=random.choice([10, 90, 700]))
        new = edit(random, old, 5, lambda size, pool=pool: random.choices(pool + fresh_lines(3), k=size))
        assert changed_lines(old, new) == Indel.distance(old, new)


@pytest.mark.parametrize("repeated", [False, True])
def test_a_block_moved_across_a_long_file(repeated):
    old = Random(2).choices(fresh_lines(40), k=60_000) if repeated else fresh_lines(60_000)
    assert changed_lines(old, old[100:] + old[:100]) <= 220


@pytest.mark.parametrize("prefer", [None, "ours", "theirs"])
def test_text_merges_agree_with_git(git, prefer):
    random, outcomes = Random(3), set()
    for _ in range(150):
        lines = fresh_lines(random.randint(1, 25))
        shared = edit(random, lines, 1) if random.random() < 0.3 else lines
        versions = [b"".join(version) for version in (lines, edit(random, shared), edit(random, shared))]
        if random.random() < 0.2 and all(versions):
            versions = [version.replace(b"\n", b"\r\n") for version in versions]
        elif random.random() < 0.2:
            versions = [version.rstrip() for version in versions]
        for name, version in zip(["base", "left", "right"], versions, strict=True):
            (git.folder / name).write_bytes(version)
        expected = git("merge-file", "-p", *[f"--{prefer}"] * bool(prefer), "left", "base", "right", check=False)
        merged = merge_text(*versions, labels=("left", "right"), prefer=prefer)
        assert merged == (expected.stdout, expected.returncode > 0), versions
        outcomes.add(merged.conflicted)
    assert outcomes == {False, prefer is None}


def test_the_same_insertion_among_repeated_lines_is_made_once():
    base, ours, theirs = b"a\nb\nx\nx\nm\nz\n", b"A\nb\nx\nx\nx\nm\nz\n", b"a\nb\nx\nx\nx\nm\nZ\n"
    assert merge_text(base, ours, theirs, labels=("1", "2")) == (b"A\nb\nx\nx\nx\nm\nZ\n", False)
