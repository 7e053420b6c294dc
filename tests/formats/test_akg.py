import json
import shutil

import pytest

from ledger.formats.importing import ImportFailedError


@pytest.fixture
def folder(samples, tmp_path):
    copy = shutil.copytree(samples / "akg" / "relu", tmp_path / "relu", copy_function=shutil.copyfile)
    for path in (copy, *copy.rglob("*/")):
        path.chmod(0o755)
    return copy


def tree_of(folder):
    return json.loads((folder / "trace.json").read_text())["tree"]


def edit(folder, change):
    document = json.loads((folder / "trace.json").read_text())
    change(document["tree"])
    (folder / "trace.json").write_text(json.dumps(document))


async def test_a_folder_comes_in_with_its_tree_files_and_state(led, folder):
    [report] = await led.import_files(folder)
    assert (report.tasks, report.added, report.warnings) == (["relu"], 4, [])
    trace = await led.find_trace("relu")
    for label, expected in list(tree_of(folder).items())[1:]:
        node = (await trace.get_node(label)).to_dict()
        assert all(node[name] == value for name, value in expected.items() if name != "timestamp")
        code = folder / "nodes" / label / "code" / "kernel.py"
        assert await trace.load_file_bytes(label, "kernel.py") == code.read_bytes()
    info = await trace.get_resume_info()
    assert (info["current_node"], (await trace.get_node("004")).status) == ("node_004", "waiting")
    assert [action.tool_name for action in info["action_history"]] == ["user_request", "generate", "ask_user"]
    assert [tool.tool_call_id for tool in info["pending_tools"]] == ["c1"]
    assert info["thinking"].latest_thinking == "start simple"
    assert (
        await trace.load_system_prompt("001", 1) == (folder / "nodes/node_001/system_prompts/turn_001.txt").read_text()
    )
    assert {line.node_id for line in await trace.blame_file("004", "kernel.py")} == {"node_001"}
    assert (await led.verify()).ok


async def test_importing_again_takes_only_what_changed_in_the_folder(led, folder):
    await led.import_files(folder)
    trace = await led.find_trace("relu")
    await trace.update_node_result("004", {"answer": "yes"})
    before = (await led.verify()).events
    await led.import_files(folder.parent / "relu" / "trace.json")
    assert (await led.verify()).events == before
    edit(folder, lambda tree: tree.update(node_005={"parent_id": "node_003", "action": {"type": "verify"}}))
    edit(folder, lambda tree: tree["node_003"].update(metrics={"performance": 2}))
    [report] = await led.import_files(folder)
    assert (report.added, report.updated) == (1, 1)
    assert (await trace.get_node("003")).metrics == {"performance": 2}
    assert (await trace.get_node("004")).result == {"answer": "yes"}


async def test_an_export_gives_the_folder_back(led, folder, tmp_path):
    await led.import_files(folder)
    await led.export_to("relu", "akg", out := tmp_path / "out")
    for label, expected in tree_of(folder).items():
        assert all(tree_of(out)[label][name] == value for name, value in expected.items() if name != "timestamp")
    for path in (path for path in folder.rglob("*") if path.is_file() and path.name != ".traceconfig"):
        twin = out / path.relative_to(folder)
        if path.name in ("thinking.json", "pending_tools.json"):
            assert json.loads(twin.read_text()) == json.loads(path.read_text())
        elif path.suffix == ".json":
            assert json.loads(twin.read_text()).keys() >= json.loads(path.read_text()).keys()
        else:
            assert twin.read_bytes() == path.read_bytes()


async def test_a_task_survives_export_and_import(led, trace, tmp_path):
    files = {"src/a.py": "a\r\n", "data.bin": b"\xff\x00"}
    node = await trace.add_node({"type": "write"}, {"n": 1}, kind="tool", files=files, agent="coder", error="late")
    await trace.save_log(node, "build/out", "ok")
    await trace.append_action(node, {"type": "lint"})
    await led.export_to("task", "akg", tmp_path / "out")
    [report] = await led.import_files(tmp_path / "out")
    copy = await led.find_trace(report.tasks[0])
    found = await copy.get_node(node)
    assert copy.id != trace.id
    assert (found.kind, found.status, found.agent, found.error) == ("tool", "failed", "coder", "late")
    assert await copy.load_file_bytes(node, "data.bin") == b"\xff\x00"
    assert await copy.load_log(node, "build/out") == "ok"
    assert [each.tool_name for each in await copy.get_full_action_history()] == ["user_request", "write", "lint"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tree: tree["node_002"].update(parent_id="node_003"), "its own ancestor"),
        (lambda tree: tree["node_002"].update(parent_id="gone"), "parent of node_002"),
        (lambda tree: tree.update({"../up": {"parent_id": "root"}}), "is not a node"),
        (lambda tree: tree.pop("node_004"), "current node"),
    ],
)
async def test_a_bad_folder_adds_nothing(led, folder, damage, cause):
    edit(folder, damage)
    with pytest.raises(ImportFailedError, match=cause):
        await led.import_files(folder)
    assert await led.tasks() == []
