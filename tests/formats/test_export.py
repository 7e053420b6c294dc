import base64
import json
import shutil
import subprocess
from collections import Counter

import pytest
from atif import Trajectory
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import ledger
from ledger.errors import InvalidInputError, NodeNotFoundError
from ledger.formats import EXPORT_FORMATS
from ledger.formats.readers.otlp import otlp_spans
from tests.conftest import unavailable
from tests.formats.transcripts import read

KEY = "sk-proj-" + "Zx9Qw8Er7Ty6Ui5Op4As3Df2Gh1Jk0Lm" * 2
MARKUP = 'x"]; n0 --> evil["<script>\\" & %% `\n\x1b[31m'


def as_protobuf(text):
    """OTLP's JSON is protobuf's, but with ids in hex."""

    def ids_in_base64(fields):
        ids = fields.keys() & {"traceId", "spanId", "parentSpanId"}
        return fields | {name: base64.b64encode(bytes.fromhex(fields[name])).decode() for name in ids}

    return ParseDict(json.loads(text, object_hook=ids_in_base64), ExportTraceServiceRequest())


def calls(nodes):
    return Counter((node.name, json.dumps(node.arguments, sort_keys=True)) for node in nodes)


async def test_exports_of_the_samples_are_valid_and_keep_their_calls(samples, sqlite_url):
    expected = json.loads((samples / "expected.json").read_text())
    small = [name for name, facts in expected.items() if "tool_names" in facts and facts["bytes"] < 400_000]
    async with ledger.open(sqlite_url) as led:
        for report in await led.import_files(*(samples / name for name in small)):
            for task in report.tasks:
                tree = await (await led.masked().find_trace(task)).get_tree()
                tools = [node for node in tree.tree.values() if node.kind == "tool"]
                stored = Counter((node.name, json.dumps(node.action["arguments"], sort_keys=True)) for node in tools)
                tokens = sum(node.metrics.get("total_tokens", 0) for node in tree.tree.values() if node.kind == "model")
                atif, otlp = await led.export(task, "atif"), await led.export(task, "otlp")
                is_whole = Trajectory.model_validate_json(atif).notes is None
                as_protobuf(otlp)
                for text in (otlp, atif) if is_whole else (otlp,):
                    again = read(text.encode())
                    assert calls(again.tools) == stored, task
                    assert sum(node.metrics.get("total_tokens", 0) for node in again.nodes) == tokens, task
                assert is_whole or "agent-sessions" in report.source, task


async def test_atif_follows_one_path_and_says_what_it_left_out(led, trace):
    await trace.add_node({"type": "generate", "op": "relu"}, {"ok": (1, float("nan"))}, {"input_tokens": 5})
    await trace.add_node({"type": "verify", "arguments": [1, 2]}, error="wrong")
    await trace.add_node({"type": "optimize"}, parent="node_001", status="pending")
    current = Trajectory.model_validate_json(await led.export("task", "atif"))
    assert current.steps[0].message == "write a relu kernel"
    assert [step.tool_calls[0].function_name for step in current.steps[1:]] == ["generate", "optimize"]
    assert (current.final_metrics.total_prompt_tokens, current.notes[:2]) == (5, "1 ")
    other = Trajectory.model_validate_json(await led.export("task", "atif", at="002"))
    assert other.steps[-1].observation.results[0].content == "wrong"


async def test_a_task_with_no_nodes_exports_validly(led):
    await led.trace("empty")
    assert len(Trajectory.model_validate_json(await led.export("empty", "atif")).steps) == 1
    assert len(as_protobuf(await led.export("empty", "otlp")).resource_spans[0].scope_spans[0].spans) == 1


@pytest.mark.parametrize("format", EXPORT_FORMATS)
async def test_exports_hold_tokens_and_no_originals(led, tmp_path, format):
    trace = await led.trace("ann@example.com", task_input=KEY, metadata={"key": KEY})
    files = {f"{KEY}.env": f"KEY={KEY}\n"}
    node = await trace.add_node({"type": KEY}, KEY, files=files, agent=KEY, context={"model": KEY}, baggage={KEY: KEY})
    await trace.save_thinking(node, KEY)
    await trace.save_log(node, f"../{KEY}", KEY)
    await led.export_to("ann@example.com", format, out := tmp_path / "exports" / "out")
    written = " ".join(f"{path} {path.read_text()}" for path in out.parent.rglob("*") if path.is_file())
    assert "masked" in written
    assert KEY[8:30] not in written
    assert "ann@" not in written


@pytest.fixture
async def lineage(led, trace):
    source = await led.trace("source")
    used = await source.get_node(await source.add_node({"type": "fetch"}))
    await trace.add_node({"type": MARKUP}, uses=[used.id])
    await trace.add_node({"type": "other"}, parent="root")


async def test_graphviz_draws_names_as_text(led, lineage):
    if not shutil.which("dot"):
        unavailable("Graphviz is not installed")
    drawn = subprocess.run(
        ["dot", "-Tjson"], input=await led.export("task", "graphviz"), capture_output=True, text=True
    )
    graph = json.loads(drawn.stdout)
    assert [(edge["tail"], edge["head"]) for edge in graph["edges"]] == [(0, 1), (0, 2), (3, 1)]
    texts = [[part["text"] for part in node["_ldraw_"] if "text" in part] for node in graph["objects"]]
    assert texts[1][1].startswith(MARKUP.split("\n")[0])
    assert texts[3][0] == "source:node_001"


async def test_mermaid_escapes_names(led, lineage):
    text = await led.export("task", "mermaid")
    assert [line.strip() for line in text.splitlines() if "->" in line] == [
        "n0 --> n1",
        "n3 -.->|used by| n1",
        "n0 --> n2",
    ]
    assert text.count('"') == 8
    assert "<script" not in text


async def test_agent_trace_gives_each_line_its_node_and_model(led, trace):
    first = await trace.add_node({"type": "write"}, files={"a.py": "1\n2\n3\n"}, context={"model": "m-1"})
    await trace.add_node({"type": "edit"}, files={"a.py": "1\nb\n3\n4\n"}, kind="external")
    [file] = json.loads(await led.export("task", "agent-trace"))["files"]
    model, person = file["conversations"]
    assert model["url"] == f"urn:uuid:{(await trace.get_node(first)).id}"
    assert (model["contributor"], person["contributor"]) == ({"type": "ai", "model_id": "m-1"}, {"type": "unknown"})
    assert [(each["start_line"], each["end_line"]) for each in person["ranges"]] == [(2, 2), (4, 4)]


async def test_a_failed_export_leaves_the_earlier_file(led, trace, saved):
    path = saved(b"earlier")
    with pytest.raises(NodeNotFoundError):
        await led.export_to("task", "atif", path, at="node_009")
    with pytest.raises(InvalidInputError, match="new or empty folder"):
        await led.export_to("task", "akg", path.parent)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"earlier"]


async def test_the_command_prints_a_node_a_line(trace, cli):
    await trace.add_node({"type": "count"}, 107505301260286111)
    done = cli("export", "ta", "--format", "jsonl")
    assert [json.loads(line)["result"] for line in done.stdout.splitlines()] == [None, 107505301260286111]
    assert cli("export", "task", "--format", "akg").exit_code == 2


async def test_an_export_cannot_replace_the_ledger(sqlite_url, tmp_path):
    async with ledger.open(sqlite_url) as led:
        await led.trace("task")
        (tmp_path / "link").symlink_to(led._log.database.location)
        for path in (led._log.database.location, tmp_path / "link"):
            with pytest.raises(ledger.InvalidInputError, match="is not replaced"):
                await led.export_to("task", "jsonl", path)
        assert (await led.verify()).ok


async def test_model_spans_are_clients_of_a_provider(led, trace):
    for context in (
        {"model": "claude-sonnet-4-5"},
        {"model": "gemini-2.5-pro"},
        {"provider": "groq"},
        {"model": "mine"},
    ):
        await trace.add_node({"type": "ask"}, kind="model", context=context)
    await trace.add_node({"type": "look"}, kind="tool")
    spans = otlp_spans(json.loads(await led.export("task", "otlp")))[1:]
    assert [(span.kind, span.attributes.get("gen_ai.provider.name")) for span in spans] == [
        *(("client", name) for name in ("anthropic", "gcp.gen_ai", "groq", "unknown")),
        ("internal", None),
    ]
