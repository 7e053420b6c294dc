import subprocess

import pytest

from tests.support import python, run_python

FRAMEWORKS = {"langgraph": "langgraph", "langchain": "langchain_core", "autogen": "autogen_agentchat"}


@pytest.mark.parametrize(("extra", "module"), [*FRAMEWORKS.items(), ("otel", "opentelemetry.sdk")])
def test_a_missing_framework_names_its_extra(extra, module):
    program = """
        import importlib, sys
        from ledger.errors import MissingExtraError
        sys.modules[sys.argv[2]] = None
        try:
            importlib.import_module(f"ledger.integrations.{sys.argv[1]}")
        except MissingExtraError as error:
            print(error)
    """
    assert f"pip install '.[{extra}]'" in run_python(program, extra, module)


def test_migrate_makes_no_ledger_without_its_extra(tmp_path):
    (tmp_path / "old.db").touch()
    program = "import runpy, sys; sys.modules['langgraph'] = None; runpy.run_module('ledger', run_name='__main__')"
    done = subprocess.run(python(program, "migrate", "old.db"), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "'.[langgraph]'" in done.stderr
    assert not (tmp_path / ".ledger").exists()
