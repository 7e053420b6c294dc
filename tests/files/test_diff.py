from random import Random

from tests.files.support import mutate, read_folder, write_folder


async def test_git_applies_the_patch_between_any_two_nodes(local_trace, work, git):
    trace = local_trace
    random, leaves, states = Random(7), {}, {}
    for _ in range(40):
        write_folder(work, leaves := mutate(random, leaves, 3))
        states[await trace.snapshot(work)] = leaves
    nodes = list(states)
    for index in range(len(nodes) - 1):
        for old, new in [(nodes[index], nodes[index + 1]), (nodes[index], random.choice(nodes))]:
            write_folder(git.folder, states[old])
            git("apply", "--allow-empty", "--whitespace=nowarn", stdin=(await trace.diff_nodes(old, new)).encode())
            assert read_folder(git.folder) == states[new]


async def test_the_patch_is_the_one_git_writes(trace, git):
    lines = [f"{number}\n" for number in range(40)]
    before = {"edited": "".join(lines), "old name": "".join(lines[::-1]) + "x", "gone": "soon\n"}
    lines[2], lines[8], lines[30] = "two\n", "", "thirty\nmore\n"
    after = {"edited": "".join(lines).rstrip(), "renamed é": before["old name"], "new": "1\n", "empty": ""}
    nodes, trees = [], []
    for files in (before, after):
        write_folder(git.folder, {name.encode(): ("file", text.encode()) for name, text in files.items()})
        nodes.append(await trace.snapshot(git.folder))
        git("add", "-A")
        trees.append(git("write-tree").stdout.decode().strip())
    assert await trace.diff_nodes(*nodes) == git("diff", *trees).stdout.decode()
    assert await trace.diff_nodes(nodes[0], nodes[0]) == ""
