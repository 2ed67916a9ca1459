"""`plain` as a FastAPI service. The handler is `async`, which saves it a thread, and takes the bytes unvalidated."""

import os

from fastapi import FastAPI, Request, Response

from benchmarks.baselines import Plain

plain = Plain(os.environ["MODEL_FILE"], os.environ["RANKSTREAM_REDIS"])
app = FastAPI()


@app.post("/rank")
async def rank(request: Request) -> Response:
    return Response(plain.answer(await request.body()), media_type="application/msgpack")
