import json
import shlex

from tests.files.support import KEY, read_files, write_files


def test_the_commands_from_snapshot_to_resume(cli, work, git, tmp_path):
    def report(*arguments, status=0):
        done = cli(*arguments, "--json")
        assert done.exit_code == status, done.stderr
        return json.loads(done.stdout)

    write_files(work, {"a": "1\n2\n3\n", "node_modules/x": ""})
    assert "skipped node_modules" in cli("snapshot", "task", work).stdout
    for text in ("one\n2\n3\n", "1\n2\nthree\n", "uno\n2\n3\n"):
        write_files(work, {"a": text})
        assert report("snapshot", "task", work, "--parent", "001")["files"] == 1
    assert report("merge", "ta", "002", "004", status=1)["conflicts"] == ["a"]
    assert report("merge", "ta", "002", "004", "--theirs")["conflicts"] == []
    merged = report("merge", "ta", "002", "003")["node_id"]
    assert [line["node_id"] for line in report("blame", "task", "a")] == ["node_002", "node_001", "node_003"]
    assert cli("blame", "task", "a", "--at", "002").stdout.startswith("node_002 snapshot  1  one\n")
    assert len(report("blame", "task", "a", "--history")) == 4
    assert report("diff", "task", "001", merged)["files"] == [{"change": "modified", "path": "a"}]
    git("apply", stdin=cli("diff", "task", "root", merged).stdout_bytes)
    assert report("resume", "task", "--into", tmp_path / "copy")["restored"]["added"] == ["a"]
    assert read_files(git.folder) == read_files(tmp_path / "copy") == {"a": "one\n2\nthree\n"}


def test_restore_previews_and_prints_its_undo(cli, work):
    write_files(work, {"a": "saved"})
    cli("snapshot", "my task", work)
    write_files(work, {"a": "unsaved"})
    assert "changed a (has unsaved edits)" in cli("restore", "my task", "001", work, "--preview").stdout
    undo = shlex.split(cli("restore", "my task", "001", work).stdout.partition("To undo: nodeledger")[2])
    assert read_files(work) == {"a": "saved"}
    assert cli(*undo).exit_code == 0
    assert read_files(work) == {"a": "unsaved"}


def test_output_holds_no_credential_or_escape_and_restore_is_exact(cli, work, tmp_path):
    files = {"a": f"key = '{KEY}'\n\x1b[2J\n", KEY: "", "\x1b[31m": ""}
    write_files(work, files)
    cli("snapshot", "task", work)
    shown = cli("blame", "task", "a").stdout + cli("restore", "task", "001", tmp_path / "copy").stdout
    shown += cli("diff", "task", "root", "001", "--names").stdout
    assert "\x1b" not in shown
    assert KEY not in shown + cli("diff", "task", "root", "001").stdout
    assert read_files(tmp_path / "copy") == files


def test_bad_input_exits_2_and_names_the_cause(cli, work):
    write_files(work, {"a": ""})
    cli("snapshot", "task", work)
    for arguments, cause in [
        (("snapshot", "task", work / "absent"), "does not exist"),
        (("restore", "task", "009", work), "no node"),
        (("restore", "task", "001", work / "a"), "not a directory"),
        (("blame", "task", "absent"), "no file"),
        (("merge", "task", "001", "root", "--ours", "--theirs"), "not both"),
    ]:
        done = cli(*arguments)
        assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr


def test_snapshot_takes_a_prefix_and_says_so_unless_the_task_is_new(cli, work):
    cli("snapshot", "run-10", work)
    refused = cli("snapshot", "run-1", work)
    assert refused.exit_code == 2 and "--new" in refused.stderr
    done = cli("snapshot", "run-", work)
    assert done.stdout.startswith("run-10 node_002") and "stands for the task run-10" in done.stderr
    assert cli("snapshot", "run-1", work, "--new").stdout.startswith("run-1 node_001")
    assert cli("snapshot", "run-1", work).stdout.startswith("run-1 node_002")
    for arguments in (["run-1", work, "--new"], ["run", work], ["other", work, "--parent", "001"]):
        assert cli("snapshot", *arguments).exit_code == 2
    assert len(json.loads(cli("tasks", "--json").stdout)) == 2
