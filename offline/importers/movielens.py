"""The importer of MovieLens. It has no rankings, so they are made of a sitting's ratings and sampled films."""

import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from rankstream.features.columns.layouts import Vocabulary
from rankstream.offline.data.column_types import Conventions, Kind
from rankstream.offline.data.files import DataError
from rankstream.offline.importers.named_files import beside, files_in, is_named, read_named
from rankstream.offline.importers.writer import write_data
from rankstream.offline.progress import Progress, no_progress

LIKED_FROM = 4
_SITTING_MS, _SITTING_SIZE = 30 * 60_000, 10
_NEARBY = 5_000
_RATINGS: dict[str, Kind] = {"userId": "text", "movieId": "text", "rating": "number", "timestamp": "time"}
_MOVIES: dict[str, Kind] = {"movieId": "text", "title": "text", "genres": "text"}


def import_movielens(
    sources: Sequence[Path],
    output: Path,
    conventions: Conventions,
    *,
    negatives: int = 20,
    history: int = 200,
    seed: int = 0,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """A rating of 4 or more is the outcome `like`. Histories hold only ratings from before the example."""
    files = files_in(sources)
    logs = [file for file in files if is_named(file, "ratings")] or [f for f in files if not is_named(f, "movies")]
    if not logs:
        raise DataError(f"there is no ratings.csv in {', '.join(map(str, sources))}")
    ratings = _Ratings(logs, conventions, progress)
    movies = next((file for file in files if is_named(file, "movies")), None) or beside(logs[0], "movies")
    tables = {"movies": _movies(movies, conventions)} if movies else {}
    examples = ratings.examples(negatives, history, np.random.default_rng(seed))
    counts = {"ratings": len(ratings.times)} | write_data(output, examples, tables, progress)
    return ({"repeated ratings, of which the first counts": ratings.repeats} if ratings.repeats else {}) | counts


class _Ratings:
    """In the order of user, then time, as a few numbers each."""

    def __init__(self, files: Sequence[Path], conventions: Conventions, progress: Progress) -> None:
        users, films, numbers = Vocabulary(), Vocabulary(), array("q")
        for done, (place, row) in enumerate(read_named(files, _RATINGS, conventions), 1):
            if not 0 <= row["rating"] <= 5:
                raise DataError(f"{place}: the rating is {row['rating']}; it should be from 0 to 5")
            numbers.extend((users[row["userId"]], films[row["movieId"]], row["timestamp"], row["rating"] >= LIKED_FROM))
            progress("reading ratings", done, None)
        user, film, time, liked = np.frombuffer(numbers, np.int64).reshape(-1, 4).T
        # Numbered by name, so that the order of the rows changes nothing.
        self._user_ids, user = np.unique(np.array(users.words[1:])[user - 1], return_inverse=True)
        self._film_ids, film = np.unique(np.array(films.words[1:])[film - 1], return_inverse=True)
        order = np.lexsort((film, time, user))
        kept = order[np.sort(np.unique((user * len(films) + film)[order], return_index=True)[1])]
        self.repeats = len(order) - len(kept)
        self._users, self._films, self.times, self._liked = user[kept], film[kept], time[kept], liked[kept] > 0

    def examples(self, negatives: int, history: int, generator: np.random.Generator) -> Iterator[dict[str, Any]]:
        by_time = self.times.argsort(kind="stable")
        timeline, moments = self._films[by_time], self.times[by_time]
        for start, end in sorted(self._sittings(), key=lambda sitting: self.times[sitting[0]]):
            user, time = self._users[start], int(self.times[start])
            first, last = self._users.searchsorted([user, user + 1])
            # As others rated them around that time. Drawn evenly, or only from the past, they would be easy to spot.
            now = moments.searchsorted(time)
            nearby = timeline[max(0, now - _NEARBY) : now + _NEARBY]
            drawn = generator.choice(nearby, 10 * negatives)
            drawn = drawn[~np.isin(drawn, self._films[first:last])]
            actions = [*self._films[start:end], *list(dict.fromkeys(drawn.tolist()))[:negatives]]
            past = slice(first, first + self.times[first:start].searchsorted(time))
            seen, liked = self._film_ids[self._films[past]], self._liked[past]
            yield {
                "id": f"{self._user_ids[user]}-{start - first + 1}",
                "timestamp": time,
                "shared": {
                    "user": str(self._user_ids[user]),
                    "liked": seen[liked][::-1][:history][::-1].tolist(),
                    "disliked": seen[~liked][::-1][:history][::-1].tolist(),
                },
                "actions": [{"id": film} for film in self._film_ids[generator.permutation(actions)].tolist()],
                "outcomes": [
                    {
                        "action": str(self._film_ids[self._films[row]]),
                        "event": "like",
                        "timestamp": int(self.times[row]),
                    }
                    for row in range(start, end)
                    if self._liked[row]
                ],
            }

    def _sittings(self) -> Iterator[tuple[int, int]]:
        breaks = ((np.diff(self._users) != 0) | (np.diff(self.times) > _SITTING_MS)).nonzero()[0] + 1
        for first, last in zip([0, *breaks.tolist()], [*breaks.tolist(), len(self.times)], strict=True):
            yield from ((start, min(start + _SITTING_SIZE, last)) for start in range(first, last, _SITTING_SIZE))


def _movies(path: Path, conventions: Conventions) -> Any:
    rows = []
    for _, row in read_named([path], _MOVIES, conventions, optional=("title", "genres")):
        year = re.search(r"\((\d{4})\)$", row["title"] or "")
        genres = [genre for genre in (row["genres"] or "").split("|") if genre not in ("", "(no genres listed)")]
        rows.append({"movie": row["movieId"], "title": row["title"], "year": year and int(year[1]), "genres": genres})
    return pyarrow.Table.from_pylist(rows)
