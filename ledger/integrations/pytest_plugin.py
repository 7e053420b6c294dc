"""A pytest plugin: a test marked `ledger` replays its run from a file, and records one only when asked to."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

_OPTION = "--ledger-record"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("nodeledger").addoption(
        _OPTION,
        choices=("none", "new", "all"),
        default="none",
        help="which tests marked `ledger` run live and have their run saved: none, those with no file yet, or all",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ledger(path=None, live=()): replay this test's skills from a recorded run")
    is_typed = any(str(argument).startswith(_OPTION) for argument in config.invocation_params.args)
    if config.getoption(_OPTION) != "none" and os.environ.get("CI") and not is_typed:
        raise pytest.UsageError(f"in CI, {_OPTION} must be on the command line itself, since it reaches real models")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if not (isinstance(item, pytest.Function) and (marker := item.get_closest_marker("ledger"))):
        return (yield)
    # The test itself is wrapped, because an async one may run in a task that began before this hook.
    test, item.obj = item.obj, _inside(_run_for(item, *marker.args, **marker.kwargs), item.obj)
    try:
        return (yield)
    finally:
        item.obj = test


def _run_for(item: pytest.Function, path: str | None = None, *, live: Any = ()) -> Any:
    from ledger.replay.exported import FileRecording, replay  # Not at the top: pytest loads every plugin.

    name = re.sub(r"[^\w.\[\]-]", lambda found: f"%{ord(found[0]):02X}", item.getmodpath())
    file, mode = (
        item.path.parent / (path or Path("runs", item.path.stem, f"{name}.jsonl")),
        item.config.getoption(_OPTION),
    )
    if mode == "all" or (mode == "new" and not file.exists()):
        return FileRecording(file)
    if not file.exists():
        pytest.fail(
            f"there is no recorded run at {file}. To run the test live and save one: pytest {_OPTION}=new", False
        )
    return replay(file, live=live)


def _inside(run: Any, test: Callable[..., Any]) -> Callable[..., Any]:
    def blocking(*args: Any, **kwargs: Any) -> Any:
        with run:
            return test(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        async with run:
            return await test(*args, **kwargs)

    return functools.wraps(test)(awaited if inspect.iscoroutinefunction(test) else blocking)
