"""Steady requests in the background, and a check of every answer."""

import threading
import time

from rankstream import Ranker
from tests.support import toy
from tests.support.cluster import decoded


class Traffic:
    def __init__(self, cluster, per_second=300, request=toy.request, also=lambda number: None):
        self._also = also
        self.sent = 0
        self._cluster, self._per_second, self._request = cluster, per_second, request
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._send)

    def _send(self):
        start = time.monotonic()
        while not self._stopping.wait(0.01):
            while self.sent < (time.monotonic() - start) * self._per_second:
                self._cluster.send(self._request(self.sent), flush=False)
                self._also(self.sent)
                self.sent += 1
            self._cluster.producer.poll(0)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        self._thread.join()

    def next_answers(self, count=100):
        """To requests that are sent from now on."""
        return self._cluster.reader("responses").wait_for(range(self.sent + 1, self.sent + 1 + count))

    def answers(self):
        """Every response, repeats too, once each request has one."""
        reader = self._cluster.reader("responses")
        reader.wait_for(range(self.sent), 180)
        return list(map(decoded, reader.messages()))

    def wrong(self, packages, source=toy.SOURCE, data=None):
        """The `ok` responses that differ from offline ranking with the package that they name."""
        rankers = {ranker.parameters.id: ranker for ranker in (Ranker(source, path, data=data) for path in packages)}
        answers = [answer for answer in self.answers() if answer["status"] == "ok"]
        wrong = [answer for answer in answers if answer["parameters"] not in rankers]
        for package_id, ranker in rankers.items():
            own = [answer for answer in answers if answer["parameters"] == package_id]
            for start in range(0, len(own), 500):
                chunk = own[start : start + 500]
                for answer, right in zip(chunk, ranker.rank_many([self._request(a["id"]) for a in chunk]), strict=True):
                    if answer["ranking"] != [{"id": entry.id, "score": entry.score} for entry in right.ranking]:
                        wrong.append(answer)
        return wrong
