"""Each page's Python blocks and `$` lines run, in order, as one script in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(page):
    parts = []
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            parts.append(code)
            continue
        commands = [line[2:] for line in code.replace("\\\n", "").splitlines() if line.startswith("$ ")]
        parts.append(f"__import__('subprocess').run(['sh', '-ec', {chr(10).join(commands)!r}], check=True)\n")
    return "\n".join(parts)


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(script_of(page))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        [sys.executable, "example.py"],
        cwd=tmp_path,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {
        (page.name, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    }
    assert [link for link in links if not link[1].exists()] == []
    assert [page.name for page in PAGES[1:] if ("README.md", page) not in links] == []
