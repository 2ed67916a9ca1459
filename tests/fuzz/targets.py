"""The readers of untrusted bytes, each with what must hold for any input."""

import contextlib
import io
import json
import zipfile

import msgpack

from rankstream import InvalidMessage, Ranker, RankstreamError
from rankstream.models.packages.manifest import MANIFEST
from rankstream.models.packages.package import Package, describe
from rankstream.ranking.formats.decoder import Decoder
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.messages.problems import problem
from rankstream.ranking.messages.states import DesiredState
from rankstream.ranking.pipeline.binding import crash_safe
from tests.support import pipeline, toy


class Targets:
    def __init__(self, package_path):
        self._content = package_path.read_bytes()
        harmless = toy.variant(package_path.parent, ("def fragile(trouble):", "def fragile(trouble):\n    return 1"))
        self._ranker = Ranker(harmless, package_path)
        self._crash_safe = crash_safe(self._ranker.algorithm, None, None)
        self._states = Decoder(DesiredState)
        with zipfile.ZipFile(package_path) as archive:
            self._members = {name: archive.read(name) for name in archive.namelist()}
        # CatBoost's own reader is out of scope: a model that crashes it ends one pool process, and is refused.
        self._mutable = [name for name in self._members if not name.endswith(".cbm")]
        self._mate = msgpack.packb(toy.request("mate"))
        self._mate_ranking = self._ranking(pipeline.answers(self._ranker.bound, self._mate, arrival_ms=1)[0])

    def seeds(self, target):
        if target == "package":
            return [bytes([n]) + self._members[name] for n, name in enumerate(self._mutable)] + [
                b"\xff" + self._content
            ]
        extras = {"algorithm": "toy", "timestamp": "2026-01-01T00:00:00Z", "top_k": 2, "timeout_ms": 1e18}
        records = {
            "request": [toy.request(1, actions=2), toy.request("a", actions=1) | extras],
            "event": [{"algorithm": "toy", "version": "1", "parameters": "0" * 16, "previous": ["f" * 16]}],
        }
        return [form for record in records[target] for form in (msgpack.packb(record), json.dumps(record).encode())]

    def request(self, data):
        """It gets an answer that others can read, and its batch mate gets the usual one."""
        answer, mate = pipeline.answers(self._ranker.bound, data, self._mate, arrival_ms=1)
        assert self._ranking(mate) == self._mate_ranking
        assert answer.status != "degraded" or answer.problem.code == "timeout", answer.problem
        (last_resort,) = pipeline.answers(self._crash_safe, data, arrival_ms=1, failure=problem("crashed", ""))
        for one in (answer, last_resort):
            MSGPACK.encode(one)
            assert one.response or one.status == "error"
            for value in filter(None, (one.response, *one.audits)):
                assert "id" in (json.loads(value) if JSON.recognises(data) else msgpack.unpackb(value))

    def event(self, data):
        try:
            state = self._states.decode(data)
        except InvalidMessage as error:
            MSGPACK.encode(problem("invalid_event", error))
        else:
            assert all(len(bytes.fromhex(package)) == 8 for package in state.packages)
            assert self._states.decode(MSGPACK.encode(state)) == state

    def package(self, data):
        """It loads or is refused. The first byte picks a member, whose checksum is then made right."""
        member = data and data[0] < len(self._mutable) and self._mutable[data[0]]
        data = self.repacked({member: data[1:]}) if member else data[1:]
        with contextlib.suppress(RankstreamError):
            package = Package("fuzzed", io.BytesIO(data))
            package.check_members()
            Ranker(self._ranker.algorithm, package).rank(self._mate)

    def repacked(self, changed):
        members = self._members | changed
        if others := changed.keys() - {MANIFEST}:
            manifest = json.loads(members[MANIFEST])
            for name in others:
                content = members[name]
                manifest["members"][name] = {"sha256": describe(io.BytesIO(content)).sha256, "size": len(content)}
            members[MANIFEST] = json.dumps(manifest).encode()
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return file.getvalue()

    @staticmethod
    def _ranking(answer):
        return msgpack.unpackb(answer.response)["ranking"]
