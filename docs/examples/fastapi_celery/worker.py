"""The worker. Its calls join the task of the request that sent them, and its hook reads the conversation id."""

import os

from celery import Celery, Task, signals

import ledger

REDIS_URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379/0")


class LinkedTask(Task):
    def __call__(self, *args, **kwargs):
        # The context is attached for this one task, and detached however it ends.
        with ledger.extract(self.request.headers):
            return super().__call__(*args, **kwargs)


celery = Celery("chat", broker=REDIS_URL, backend=REDIS_URL, task_cls=LinkedTask)


@signals.before_task_publish.connect
def send_context(headers, **_):
    ledger.inject(headers)


@signals.worker_process_shutdown.connect
def save_queued_calls(**_):
    ledger.flush()  # Celery's worker processes leave without running `atexit`.


@ledger.hook("after_call", kind="model")
def charge_conversation(event_name: str, event: ledger.EventContext) -> None:
    celery.backend.client.hincrby("tokens", event.baggage["conversation_id"], event.metrics["total_tokens"])


@ledger.skill(kind="model")
def ask_model(message: str) -> str:
    ledger.annotate(model="echo", metrics={"total_tokens": len(message.split())})
    return f"You said: {message}"


@celery.task
@ledger.skill(kind="agent")
def reply(message: str) -> str:
    return ask_model(message)
