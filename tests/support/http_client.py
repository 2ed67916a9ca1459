"""A server with no Kafka, and a client for it."""

import sys

import requests

from tests.support.servers import Server, free_port


class HttpClient:
    def __init__(self, port):
        self.port, self.url, self._session = port, f"http://127.0.0.1:{port}", requests.Session()

    def get(self, path, **options):
        return self._session.get(self.url + path, **options)

    def post(self, path, body, **options):
        return self._session.post(self.url + path, **{"data" if isinstance(body, bytes) else "json": body}, **options)


class HttpServer(Server, HttpClient):
    def __init__(self, folder, *arguments, environment=None):
        HttpClient.__init__(self, free_port())
        options = ["--no-kafka", "--http", self.port, "--processes", 1, "--redis", "none"]
        command = [sys.executable, "-P", "-m", "rankstream", "serve", *map(str, (*options, *arguments))]
        Server.__init__(self, folder / "http", command, environment)

    def answers(self):
        try:
            return self.get("/readyz").ok
        except requests.ConnectionError:
            return False
