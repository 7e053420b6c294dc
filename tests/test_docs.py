"""Each page's Python blocks and `$` lines run, in order, as one script in an empty folder.

A block that opens with `python title="NAME"` is saved as that file, and is not run. The guide's commands must also
print what the guide shows, where `…` stands for any text.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs/guide.md"
BLOCK = re.compile(r'^```(python|console)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
COMMAND_AND_OUTPUT = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# Random ids differ from run to run, and each shell reports a SIGKILL in its own words.
UNSTABLE = re.compile(r"[0-9a-f-]{24,}|^.*Killed.*\n", re.MULTILINE)


def script_of(page):
    parts = []
    for language, file_name, code in BLOCK.findall(page.read_text()):
        if file_name:
            parts.append(f"__import__('pathlib').Path({file_name!r}).write_text({code!r})\n")
        elif language == "python":
            parts.append(code)
        else:
            commands = [line[2:] for line in code.replace("\\\n", "").splitlines() if line.startswith("$ ")]
            parts.append(f"__import__('subprocess').run(['sh', '-ec', {chr(10).join(commands)!r}], check=True)\n")
    return "\n".join(parts)


def output_of(command, folder):
    """Run a command that must succeed, and return its two outputs as a terminal would show them."""
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"COLUMNS": "120", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(script_of(page))
    output_of([sys.executable, "example.py"], tmp_path)


def test_the_guide_shows_what_its_commands_print(tmp_path):
    for _, file_name, code in BLOCK.findall(GUIDE.read_text()):
        if file_name:
            (tmp_path / file_name).write_text(code)
        for command, shown in COMMAND_AND_OUTPUT.findall(code):
            printed = output_of(["sh", "-ec", command], tmp_path)
            pattern = ".*".join(map(re.escape, UNSTABLE.sub("", shown).split("…")))
            assert re.fullmatch(pattern, UNSTABLE.sub("", printed), re.DOTALL), f"$ {command}\n{printed}"


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {
        (page.name, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    }
    assert [link for link in links if not link[1].exists()] == []
    assert [page.name for page in PAGES[1:] if ("README.md", page) not in links] == []
