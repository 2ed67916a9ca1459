"""Writes the articles, and a log of simulated readers: prepare.py WIKINEWS_FOLDER DIR"""

import json
import random
import re
import sys
from pathlib import Path

import pandas

source, folder = map(Path, sys.argv[1:])
folder.mkdir(parents=True, exist_ok=True)
articles = pandas.concat(map(pandas.read_csv, sorted(source.glob("wikinews_*.csv"))), ignore_index=True)
articles = articles.rename(columns={"text": "content"}).assign(id=lambda frame: [f"a{row}" for row in frame.index])

# Wikinews has no clicks. These readers like sport, and favour football. Each is shown five articles, each article once.
generator = random.Random(0)
with (folder / "examples.jsonl").open("w") as file:
    for reader, shown in articles.groupby(articles.index // 5):
        outcomes = []
        for one in shown.itertuples():
            sport, football = (
                re.search(words, f"{one.title} {one.content}")
                for words in (r"\b(goals?|players?|league)\b", "football")
            )
            is_clicked = generator.random() < (0.85 if sport else 0.2)
            is_favoured = generator.random() < (0.8 if football else 0.15) * (1 if is_clicked else 0.1)
            events = ["click"] * is_clicked + ["favour"] * is_favoured
            outcomes += [{"action": one.id, "event": event} for event in events]
        actions = [{"id": name} for name in shown.id]
        print(json.dumps({"id": f"reader-{reader}", "actions": actions, "outcomes": outcomes}), file=file)

# A few are blanked on purpose, to show what becomes of an article that lacks an embedding.
for column, rows in (("url", [3, 150]), ("title", [40, 41]), ("content", [41, 200, 280])):
    articles.loc[rows, column] = ""
articles[["id", "url", "title", "content"]].to_csv(folder / "articles.csv", index=False)
