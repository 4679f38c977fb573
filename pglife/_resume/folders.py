"""What one world holds for the ``resume`` folders of its stages."""

import functools
import os
from collections.abc import Callable

from pglife._errors import UsageError
from pglife._options.options import Request
from pglife._rendezvous.values import Variables
from pglife._resume.disk.claims import Claims
from pglife._resume.disk.usage import UsageNotes
from pglife._resume.inputs import watching
from pglife._storage.location import Location
from pglife._storage.parsing import location_of

_VARIABLE = "PGLIFE_FOLDER"


def from_environment() -> Location | None:
    """Return the run's folder that the environment names, if it names one."""
    text = Variables(os.environ).text(_VARIABLE)
    return location_of(text, _VARIABLE).anchored() if text else None


class Folders:
    """The run's folder, this rank's claims, and its notes of the records that it has used."""

    def __init__(self, key: str, default: Location | None, last_failure: Callable[[], str]) -> None:
        self.default = default  # the `folder` of the world
        self.claims = Claims(key, watching.paused)
        self.usage = UsageNotes(last_failure)

    def of(self, request: Request) -> Location:
        """Return the folder of a request that has ``resume``."""
        if isinstance(request.resume, Location):
            return request.resume.absolute()
        if found := self.default or from_environment():
            return found.absolute()
        raise UsageError(
            f"{request.describe()} has resume=True, but the run has no folder. Open "
            f"pglife.world(folder='runs/7') around it, or set {_VARIABLE}."
        )

    def close(self, *, has_ended: bool) -> None:
        """Release the claims. ``has_ended`` is false if the job has failed or was stopped."""
        self.claims.close(functools.partial(self.usage.write, has_ended=has_ended))
