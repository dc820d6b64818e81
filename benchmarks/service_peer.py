"""The usual way to serve a bandit: FastAPI, MABWiser, and a synced SQLite commit for each request."""

import os
import sqlite3
import time
import uuid

from fastapi import FastAPI
from mabwiser.mab import MAB, LearningPolicy
from pydantic import BaseModel

ARMS = list("abcdefghij")
bandit = MAB(ARMS, LearningPolicy.ThompsonSampling())
bandit.fit(ARMS, [0] * len(ARMS))
connection = sqlite3.connect(os.environ["PEER_DB"], check_same_thread=False)
connection.execute("PRAGMA journal_mode = WAL")
connection.execute("PRAGMA synchronous = FULL")
connection.execute("CREATE TABLE decisions (id TEXT, time REAL, unit TEXT, arm TEXT)")
app = FastAPI()


class DecisionRequest(BaseModel):
    unit: str | None = None


@app.get("/healthz")
async def get_health():
    return {}


@app.post("/decisions")
async def create_decision(request: DecisionRequest):  # async, since a thread for each request is slower
    decision_id, arm = uuid.uuid4().hex, bandit.predict()
    with connection:
        connection.execute(
            "INSERT INTO decisions VALUES (?, ?, ?, ?)", (decision_id, time.time(), request.unit, arm)
        )
    return {"id": decision_id, "arm": arm}
