"""The actions that examples showed: their rewards, their positions, and their rows in a batch."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from rankstream.features.columns.actions import id_text, positions_by_id
from rankstream.features.columns.frame import Frame
from rankstream.features.columns.types import Index
from rankstream.offline.data.files import DataError
from rankstream.offline.data.logged import Logged, with_candidates
from rankstream.ranking.algorithms.model import Reward
from rankstream.ranking.messages.requests import Shown
from rankstream.ranking.pipeline.batch import Batch


def rewards(reward: Reward, logged: Logged) -> list[float]:
    """The rewards of the actions that were shown, in that order."""
    try:
        earned = [float(reward(tuple(outcome))) if outcome else 0.0 for outcome in logged.outcomes.values()]
    except Exception as error:
        raise DataError(f"{logged.place}: the reward raised {type(error).__name__}: {error}") from error
    if not math.isfinite(sum(earned)):
        raise DataError(f"{logged.place}: a reward is not a finite number")
    return earned


def shown_ids(logged: Logged) -> list[str]:
    """The ids of the actions that an example showed, as text."""
    return [id_text(logged.example.actions[row].id) for row in logged.outcomes]


def kept_rows(keeps: Reward, logged: Logged) -> Logged:
    """The example without the actions whose outcomes a model's `rows` refuses."""
    try:
        return msgspec.structs.replace(
            logged, outcomes={at: earned for at, earned in logged.outcomes.items() if keeps(tuple(earned))}
        )
    except Exception as error:
        raise DataError(f"{logged.place}: a model's `rows` raised {type(error).__name__}: {error}") from error


def narrowed(batch: Sequence[Logged], evaluated: Batch) -> Sequence[Logged]:
    """The examples with the actions that the batch has: those that were found, and that passed the first stage."""
    results = list(batch)
    for number, (logged, request) in enumerate(zip(batch, evaluated.requests, strict=True)):
        if number in evaluated.selections:
            results[number] = with_candidates(logged, request.actions)
        elif evaluated.kept is not None:
            results[number] = _with_kept(logged, tuple(request.actions), evaluated.kept[number])
    return results


def _with_kept(logged: Logged, actions: tuple[Any, ...], kept: Index) -> Logged:
    places = {old: new for new, old in enumerate(kept.tolist())}
    ids = positions_by_id(actions)
    ranking = logged.example.ranking and tuple(entry for entry in logged.example.ranking if str(entry.id) in ids)
    example = msgspec.structs.replace(logged.example, actions=actions, ranking=ranking)
    outcomes = {places[old]: earned for old, earned in logged.outcomes.items() if old in places}
    return Logged(example, logged.place, logged.clock, outcomes)


def _entries(logged: Logged) -> Iterator[tuple[int, int, Shown]]:
    """Each entry of its ranking, after its action's position in the request and its own number, from 1."""
    positions = positions_by_id(logged.example.actions)
    return ((positions[str(entry.id)], number, entry) for number, entry in enumerate(logged.example.ranking or (), 1))


def shown_positions(logged: Logged) -> list[int]:
    """The position that each action was shown in, from 1."""
    positions = list(range(1, len(logged.example.actions) + 1))
    for action, number, entry in _entries(logged):
        positions[action] = entry.position or number
    return positions


def action_rows(logged: Logged, number: int, frame: Frame) -> Index:
    """Each action's row in a batch, of which this is example `number`: the row for the slot that it was shown in."""
    if not frame.layers:
        return np.arange(frame.bounds[number], frame.bounds[number + 1])
    layers, slots = frame.layers_of_slots(number), logged.example.slots or ()
    by_id = {
        str(at if slot.id is None else slot.id): layer
        for at, (slot, layer) in enumerate(zip(slots, layers, strict=False))
    }
    if not by_id:
        return frame.action_rows(number, {})
    if logged.example.ranking is None:
        return frame.action_rows(number, dict(zip(range(len(logged.example.actions)), layers, strict=False)))
    wanted = {
        action: list(by_id)[at - 1 : at] if entry.slot is None else [str(entry.slot)]
        for action, at, entry in _entries(logged)
    }
    if not all(slot and slot[0] in by_id for slot in wanted.values()):
        raise DataError(f"{logged.place}: an entry of the `ranking` is in none of the `slots`")
    return frame.action_rows(number, {action: by_id[slot[0]] for action, slot in wanted.items()})


def shown_rows(batch: Sequence[Logged], frame: Frame) -> Index:
    """The rows of the actions that were shown."""
    if frame.layers:
        return np.concatenate(
            [action_rows(logged, at, frame)[list(logged.outcomes)] for at, logged in enumerate(batch)]
        )
    return np.array(
        [start + row for logged, start in zip(batch, frame.bounds, strict=False) for row in logged.outcomes], int
    )
