"""Whose a line stays, and which model produced it."""

import json

import pytest

import ledger
from ledger.errors import InvalidInputError
from tests.files.test_blame import authors, step

PARSE = "def parse(text):\n    return text.split(',')\n"
RENDER = "def render(rows):\n    return ';'.join(rows)\n"
OTHER = "import os\nimport sys\nLIMIT = 1000\n"


@pytest.mark.parametrize(
    "formatted",
    [
        PARSE.replace("\n", "\r\n"),
        PARSE.replace("    ", "\t").replace("(", "( "),
        PARSE.rstrip(),
        "def parse(\n    text\n):\n    return text.split(',')\n",
        "def parse(text): return text.split(',')\n",
    ],
)
async def test_white_space_changes_only_who_touched_a_line(trace, formatted):
    writer = await step(trace, {"a": PARSE})
    formatter = await step(trace, {"a": formatted})
    lines = await trace.blame_file(formatter, "a")
    assert [(line.node_id, line.touched_by) for line in lines] == [
        (writer, None if text in PARSE.splitlines(keepends=True) else formatter)
        for text in formatted.splitlines(keepends=True)
    ]


@pytest.mark.parametrize(
    "steps",
    [
        [{"a": RENDER, "b": OTHER + PARSE}],
        [{"a": RENDER}, {"b": OTHER + PARSE}],
        [{"b": OTHER + PARSE}, {"a": RENDER}],
    ],
    ids=["at once", "removed first", "added first"],
)
async def test_a_line_keeps_its_author_in_another_file(trace, steps):
    first = await step(trace, {"a": RENDER, "b": OTHER})
    writer = await step(trace, {"a": RENDER + PARSE})
    nodes = [await step(trace, files) for files in steps]
    mover = next(node for node, files in zip(nodes, steps, strict=True) if "b" in files)
    lines = await trace.blame_file(nodes[-1], "b")
    assert [(line.node_id, line.touched_by) for line in lines] == [(first, None)] * 3 + [(writer, mover)] * 2
    assert (await trace.blame_all_files(nodes[-1]))["b"] == lines


async def test_a_copy_and_a_common_line_belong_to_whoever_added_them(trace):
    await step(trace, {"a": PARSE + "    return None\n" + OTHER})
    await step(trace, {"a": PARSE})
    copier = await step(trace, {"b": PARSE + RENDER + "    return None\n"})
    assert await authors(trace, copier, "b") == [copier] * 5


@pytest.mark.parametrize("away", [{"a": "x\n2\ny\n"}, {"a": "x\ny\n"}, {"a": None}, {"a": b"\0"}])
async def test_even_a_short_line_comes_back_to_its_author(trace, away):
    first = await step(trace, {"a": "x\ny\n"})
    second = await step(trace, {"a": "x\n1\ny\n"})
    await step(trace, away)
    back = await step(trace, {"a": "x\n1\ny\n"})
    assert await authors(trace, back, "a") == [first, second, first]
    assert (await trace.blame_file(back, "a"))[1].touched_by == back


@pytest.mark.parametrize("line", ["total += 1\n", "\n"])
async def test_a_long_file_of_equal_lines_comes_back(trace, line):
    first, _, back = [await step(trace, {"a": text}) for text in (line * 20_000, "gone", line * 20_000)]
    assert await authors(trace, back, "a") == [first] * 20_000


async def test_a_node_shows_only_its_own_changes(trace):
    parent = await step(trace, {"a": "1\n"})
    child = await step(trace, {"b": "2\n"})
    own = await trace.diff_nodes(parent, child)
    await trace.save_code_file(parent, "a", "later\n")
    await trace.save_code_file(parent, "c", "later\n")
    assert await trace.diff_nodes(child) == own != await trace.diff_nodes(parent, child)


async def test_a_missing_file_says_where_paths_start(trace):
    node = await step(trace, {"stats.py": "1\n", "tests/stats.py": "2\n"})
    with pytest.raises(InvalidInputError, match=r"starts at the task's workspace: did you mean 'stats\.py'"):
        await trace.blame_file(node, "repo/stats.py")


@ledger.skill(kind="model")
def ask(model, reply, given=""):
    ledger.annotate(model=model)
    return REPLIES[reply]


def calling(name, **arguments):
    return {"tool_calls": [{"id": "call_1", "function": {"name": name, "arguments": json.dumps(arguments)}}]}


REPLIES = {
    "parse": PARSE,
    "render": f"Here it is:\n```python\n{RENDER}```",
    "short": "x = 1\n",
    "fine": "No problems found.",
    "quote": f"This is right:\n{PARSE}",
    "save": calling("save", text=PARSE),
    "generate": calling("generate"),
    "edit": {"old": "split(',')", "new": "rsplit(';', 1)", "function": "parse"},
}


@pytest.fixture
def models(sqlite_url, work, monkeypatch):
    """Run a program, and return the model of each line of the file that it wrote."""
    monkeypatch.setenv("NODELEDGER_URL", sqlite_url)
    monkeypatch.chdir(work)

    def run(program):
        with ledger.run("task", workspace=work) as attempt:
            program()
        lines = attempt.trace.blame_file(attempt.head, "a.py")
        with ledger.open(sqlite_url) as led:
            on_disk = led.blame("a.py")
        assert [(each.model, each.model_node_id) for each in on_disk] == [(e.model, e.model_node_id) for e in lines]
        for line in filter(lambda line: line.model, lines):
            assert attempt.trace.get_node(line.model_node_id).context["model"] == line.model
        return [line.model for line in lines]

    return run


def write(text):
    with open("a.py", "w") as file:
        file.write(text)


@ledger.skill(kind="tool")
def save(text):
    write(text)


@pytest.mark.parametrize("review", ["fine", "quote"])
def test_a_reviewer_in_between_is_not_the_model(models, review):
    assert models(lambda: [code := ask("coder", "parse"), ask("reviewer", review, code), save(code)]) == ["coder"] * 2


def test_each_of_two_models_has_its_own_lines_and_the_program_its_own(models):
    def program():
        first, second = ask("one", "parse"), ask("two", "render")
        save(first + "\n" + second.split("python\n")[1].removesuffix("```") + "# made by a template\n")

    assert models(program) == ["one", "one", "one", "two", "two", None]


def test_a_model_inside_the_writing_step(models):
    @ledger.skill(kind="tool")
    def generate():
        write(ask("inner", "short") + "# header\n")

    assert models(lambda: [ask("planner", "generate"), generate()]) == ["inner", "planner"]


def test_a_tool_call_has_the_model_that_asked_for_it(models):
    assert models(lambda: [ask("agent", "save"), ask("guard", "fine"), save(PARSE)]) == ["agent"] * 2


def test_an_edit_of_part_of_a_line_has_the_model_that_gave_the_part(models):
    @ledger.skill
    def edit(old, new, function):
        write(PARSE.replace(old, new))

    assert models(lambda: [change := ask("editor", "edit"), ask("guard", "fine"), edit(**change)]) == [None, "editor"]


def test_an_agent_that_hands_on_a_reply_did_not_produce_it(models):
    assert models(lambda: [ask("agent", "save", ask("coder", "parse")), save(PARSE)]) == ["coder"] * 2


def test_an_unknown_model_is_blank(models):
    def program():
        ask("one", "parse"), ask("two", "parse"), ask("three", "fine")
        save(PARSE + OTHER)

    assert models(program) == [None] * 5


def test_an_agent_trace_gives_each_range_its_own_model(models, tmp_path):
    models(lambda: save(ask("one", "parse") + ask("two", "render").split("python\n")[1].removesuffix("```")))
    with ledger.open() as led:
        led.export_to("task", "agent-trace", tmp_path / "trace.json")
    (file,) = json.loads((tmp_path / "trace.json").read_text())["files"]
    assert [(each["contributor"]["model_id"], each["ranges"]) for each in file["conversations"]] == [
        ("one", [{"start_line": 1, "end_line": 2}]),
        ("two", [{"start_line": 3, "end_line": 4}]),
    ]
