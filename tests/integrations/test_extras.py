import pytest

from tests.support import run_python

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
    assert f"pip install 'nodeledger[{extra}]'" in run_python(program, extra, module)
