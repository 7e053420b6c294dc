"""Runs the recipes of docs/integrations.md against a local model, each in a new environment with its framework.

    python -m tests.integrations.agents.recipes [smolagents] [adk] [crewai] [claude]

The frameworks are too large to install for every run of the tests.
"""

import json
import secrets
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.integrations.agents.random_model import RandomModel
from tests.test_docs import BLOCK, ROOT

PACKAGES = {
    "smolagents": ["smolagents", "--extra", "openai"],
    "adk": ["google-adk", "--extra", "google"],
    "crewai": ["crewai", "--extra", "openai"],
    "claude": ["claude-agent-sdk"],
}
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TESTING": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HF_HUB_OFFLINE": "1",
    "OTEL_SDK_DISABLED": "true",
}


def decide(name, project, body):
    """Call the recipe's tool, and answer once its result is in the request."""
    word, request = f"w{secrets.token_hex(6)}", json.dumps(body)

    def call(tool, **arguments):
        return [(f"call_{word}", tool, json.dumps(arguments))], None

    if name == "claude":
        is_done = '"type": "tool_result"' in request or not body.get("tools")
        return ([], word) if is_done else call("Write", file_path=str(project / "hello.txt"), content=f"{word}\n")
    if name == "crewai" and not body.get("tools"):
        action = f"Action: send\nAction Input: {json.dumps({'text': word})}"
        return [], "Thought: Next.\n" + (f"Final Answer: {word}" if "Delivered." in request else action)
    if "Delivered." not in request:
        return call("send", text=word)
    return call("final_answer", answer=word) if name == "smolagents" else ([], word)


def check(name, folder):
    venv, project = folder / "venv", folder / "project"
    project.mkdir()
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, venv], check=True)
    install = ["uv", "pip", "install", "-q", "--python", venv, ROOT, "-r", ROOT / "pyproject.toml", *PACKAGES[name]]
    subprocess.run(install, check=True)
    subprocess.run(["uv", "pip", "tree", "--python", venv, "--depth", "0", "--package", PACKAGES[name][0]], check=True)
    blocks = {title: code for _, title, code in BLOCK.findall((ROOT / "docs/integrations.md").read_text())}
    (project / "recipe.py").write_text(blocks[f"with_{name}.py"])

    with RandomModel(partial(decide, name, project)) as model:
        environment = OFFLINE | {"HOME": str(folder), "PATH": f"{venv}/bin:/usr/bin:/bin", "PYTHONUNBUFFERED": "1"}
        environment |= dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), model.url.removesuffix("/v1"))
        environment |= {"OPENAI_BASE_URL": model.url}

        def run(command):
            keys = "OPENAI_API_KEY=pid-$$ GOOGLE_API_KEY=pid-$$ ANTHROPIC_API_KEY=unused"
            options = {"cwd": project, "env": environment, "stdin": subprocess.DEVNULL, "timeout": 300}
            done = subprocess.run(["sh", "-c", f"{keys} exec {command}"], capture_output=True, text=True, **options)
            assert done.returncode in (0, -signal.SIGKILL), done.stdout + done.stderr
            return done

        if name == "claude":
            run("python recipe.py")
            (line,) = json.loads(run("nodeledger blame greet hello.txt --json").stdout)
            assert (line["action"], line["text"]) == ("Write", (project / "hello.txt").read_text().strip()), line
            return
        model.kills = True
        attempts = [run("python recipe.py") for _ in range(4)]
        assert [each.returncode for each in attempts] == [-signal.SIGKILL, -signal.SIGKILL, 0, 0]
        assert [each.stdout.count("Sending w") for each in attempts] == [0, 1, 0, 0], attempts
        assert len(model.replies) == 2
        (row,) = json.loads(run("nodeledger stats --kind model --json").stdout)
        assert row["total_tokens"] == sum(sum(reply["tokens"]) for reply in model.replies), row


if __name__ == "__main__":
    for name in sys.argv[1:] or PACKAGES:
        with tempfile.TemporaryDirectory() as folder:
            check(name, Path(folder))
        print(name, "passed", flush=True)
