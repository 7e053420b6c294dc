"""Decorated calls stored a second, until they can be queried, beside MLflow's tracing."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import ledger
from benchmarks.decorator import answer, questions
from benchmarks.harness import Row, scratch
from ledger.recording import configured_ledger


def ours(folder: Path, count: int) -> float:
    ledger.configure(folder / "ledger")
    skill, inputs = ledger.skill(answer), questions(0, count)
    with ledger.open(folder / "ledger") as led:
        began = time.perf_counter()
        for question, number in inputs:
            skill(question, number)
        ledger.flush()
        assert led.search(name="answer", limit=1)
        elapsed = time.perf_counter() - began
        assert len(led.search(name="answer", status="completed", limit=0)) == count
    configured_ledger().storage.committer.close()  # Or it would be closed while its folder is being removed.
    ledger.configure()
    return count / elapsed


def mlflow_rate(folder: Path, count: int) -> float:
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_LOGGING_LEVEL="ERROR")
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("benchmark", f"{folder}/artifacts"))
    traced, inputs = mlflow.trace(answer), questions(0, count)
    traced("warm up", 0)
    mlflow.flush_trace_async_logging()
    began = time.perf_counter()
    for question, number in inputs:
        traced(question, number)
    mlflow.flush_trace_async_logging()
    elapsed = time.perf_counter() - began
    assert len(mlflow.search_traces(max_results=count + 1, return_type="list", include_spans=False)) == count + 1
    return count / elapsed


def run(quick: bool) -> Iterator[Row]:
    with scratch() as folder:
        # Ours first: MLflow leaves threads and a large heap behind.
        rate = ours(folder, 10_000 if quick else 50_000)
        peer = mlflow_rate(folder, 200 if quick else 800)
        yield Row("Decorated calls stored", "/s", rate, "MLflow", peer, 50, higher_is_better=True)
