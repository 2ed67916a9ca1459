"""`plain` as a stock Faust agent. It runs in an environment of its own, with aiokafka below 0.15."""

import os

import faust

from benchmarks.baselines import Plain

prefix = os.environ["RANKSTREAM_PREFIX"]
plain = Plain(os.environ["MODEL_FILE"], os.environ["RANKSTREAM_REDIS"])
app = faust.App(
    prefix,
    broker=f"kafka://{os.environ['RANKSTREAM_BROKERS']}",
    key_serializer="raw",
    value_serializer="raw",
    web_enabled=False,
    datadir=os.environ["FAUST_FOLDER"],
)
responses = app.topic(f"{prefix}.responses")


@app.agent(app.topic(f"{prefix}.requests"))
async def rank(stream):
    async for key, value in stream.items():
        await responses.send(key=key, value=plain.answer(value))


if __name__ == "__main__":
    app.main()
