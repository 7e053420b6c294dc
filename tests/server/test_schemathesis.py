import json
import os
import sys

import anyio
import pytest

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def with_real_values(description, values):
    """Generated names are nearly all refused at once, and reach little code."""

    def real(name, schema):
        return {"type": "string", "enum": values[name]} if name in values else schema

    for operation in (operation for path in description["paths"].values() for operation in path.values()):
        for parameter in operation.get("parameters", ()):
            parameter["schema"] = real(parameter["name"], parameter["schema"])
    for body in ("NewNode", "Masked"):
        fields = description["components"]["schemas"][body]["properties"]
        fields.update({name: real(name, schema) for name, schema in fields.items()})
    return description


@pytest.mark.parametrize("names", ["generated", "real"])
async def test_schemathesis_finds_no_server_error_and_no_answer_off_the_description(http, tmp_path, names):
    trace = await http.led.masked().trace("task", "go")
    await trace.add_node({"type": "write"}, "ann@example.com", files={"a.py": "one\n", "b.bin": b"\0\xff"})
    await trace.add_node({"type": "check"}, error="no", files={"a.py": "two\n"})
    node = await trace.get_node("1")
    values = {
        **dict.fromkeys(("node", "left", "right", "against"), (node.id, "task:2", "task:root")),
        **dict.fromkeys(("a", "b", "parent"), ("1", "2", "root")),
        **dict.fromkeys(("digest", "fingerprint"), tuple(node.digests.values())),
        **dict.fromkeys(("since", "until"), ("2h", "2026-03-01", "0001-01-01", "99999999999w")),
        "task": ["task"],
        "path": ["a.py", "b.bin"],
        "masked": [node.result],
    }
    description = tmp_path / "openapi.json"
    description.write_text(
        json.dumps(with_real_values(await http.read("/openapi.json"), values if names == "real" else {}))
    )
    command = [sys.executable, "-m", "schemathesis.cli", "run", description, "--url", http.server.url]
    command += ["--header", f"Authorization: Bearer {http.secret}", "--checks", CHECKS, "--seed", "1"]
    command += ["--phases", "fuzzing", "--max-examples", os.environ.get("FUZZ_EXAMPLES", "12"), "--no-color"]
    command += ["--generation-database", "none", "--suppress-health-check", "all"]
    done = await anyio.run_process(command, cwd=tmp_path, check=False, env=os.environ | {"no_proxy": "127.0.0.1"})
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    if names == "real":
        answered = (await http.get("/metrics")).text
        for route, status in [("POST /v1/nodes", 201), ("GET /v1/nodes/{node}", 200), ("GET /v1/search", 200)]:
            assert f'route="{route}",status="{status}"' in answered
