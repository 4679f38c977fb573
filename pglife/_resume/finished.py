"""The record of a decorated stage that has finished, and what a skip brings back from it.

``resuming.py`` calls ``take`` at the stage's exit, and ``put_back`` in place of a skipped body.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from pglife._resume import randomness, records, snapshot, state, torch_settings
from pglife._resume.body import Body
from pglife._resume.reading import Reader
from pglife._resume.state import Saver, Taken
from pglife._resume.values.models import Model
from pglife._text import one_line, shown

# These are the names of the item that holds the result, without `share` and with it.
RESULT = "result"
SHARED = "shared"


class NotRecorded(Exception):
    """A later run cannot skip the stage. The message says why, and how to mend that."""


def take(
    body: Body, result: dict[str, object], devices: Sequence[torch.device], size: int
) -> tuple[Taken, set[int]]:
    """Snapshot a member's result, the changes that its body made, and its random state.

    Also return the ids of the unseeded models, for which the record allows other random weights.
    Raise ``NotRecorded`` if a skip could not repeat what the body did.
    """
    objects = body.inventory.objects
    _require_same_structure(body)
    installed = None if body.item else body.inventory.installed
    if installed and (action := installed.finish(body.inventory.assigned)):
        raise NotRecorded(
            f"it has {one_line(action)}, which a skip cannot repeat. Do that outside the stage."
        )
    known = objects.known()
    saver = Saver(objects, snapshot.SnapshotContext(devices=devices, size=size))
    returned = Saver(
        objects, snapshot.SnapshotContext(devices=devices, size=size, has_meshes=False)
    )
    for name, each in result.items():
        try:
            saver.taken.items[name] = returned.take(name, each, known)
        except snapshot.Unpicklable as error:
            raise NotRecorded(
                f"its result cannot be pickled: {error.why}. Use plain data, such as a state dict."
            ) from error
        known |= state.parts_of_result(each)

    # Weights that were trained beside a frozen random model are of use only with that model.
    unseeded = body.unseeded_weights()
    has_weights = any(each.copies for each in saver.taken.items.values()) or any(
        each.has_changed() for each in body.inventory.weights.nodes.values()
    )
    saver.add_wholes(unseeded if has_weights else ())
    saver.add_changes({}, known)
    for path, problem in saver.taken.problems.items():
        raise NotRecorded(
            f"its change to {state.title_of(path)} cannot be put back: {problem}. Make that "
            "object inside the stage, or name it in `ignore`."
        )
    if changed := torch_settings.changed_since(body.settings):
        saver.taken.items[torch_settings.ITEM] = saver.take(torch_settings.ITEM, changed, {})
    for name, each in randomness.as_items(randomness.capture(devices)).items():
        saver.taken.items[name] = saver.take(name, each, {})
    return saver.taken, unseeded


def _require_same_structure(body: Body) -> None:
    """Raise ``NotRecorded`` if the body has changed the layers of a model from outside it."""
    for path, node in body.inventory.objects.nodes.items():
        if not isinstance(node, Model) or node.value is None:
            continue
        if (part := node.altered_part()) is not None:
            raise NotRecorded(
                f"it has added, removed, replaced, reshaped or cast {shown(part)} in "
                f"{state.title_of(path)}. Do that before the stage, or to a copy that it returns."
            )


def outcome_of(taken: Taken, body: Body) -> str:
    """Return a digest of all that this member has made, but for its random state."""
    items = {name: each for name, each in taken.items.items() if state.is_outcome(name)}
    rows = {
        name: (hashlib.sha256(each.pickled).hexdigest(), each.digests())
        for name, each in items.items()
    }
    return records.digest_of(rows, body.files.written())


def put_back(reader: Reader, body: Body, *, has_result: bool) -> Any:
    """Repeat the body's changes, and return its result."""
    objects = body.inventory.objects
    known = objects.known()
    state.restore_wholes(reader, objects)
    name = RESULT if RESULT in reader.record.items else SHARED
    result = reader.load(name, known | objects.known()) if has_result else None
    known |= objects.known() | state.parts_of_result(result)
    changes = reader.load(state.CHANGES, known) or {}
    state.apply_changes(changes, objects, adds=True)
    torch_settings.restore(reader.load(torch_settings.ITEM) or {})
    return result
