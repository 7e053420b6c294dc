"""The endpoint. It puts the conversation id in baggage, and hands the message to a worker."""

from fastapi import FastAPI
from opentelemetry import baggage, context
from worker import reply

import ledger

app = FastAPI()


@ledger.skill
def dispatch(message: str) -> str:
    return reply.delay(message).id


@app.post("/conversations/{conversation_id}")
def post_message(conversation_id: str, message: str) -> dict[str, str]:
    token = context.attach(baggage.set_baggage("conversation_id", conversation_id))
    try:
        return {"job": dispatch(message)}
    finally:
        context.detach(token)
