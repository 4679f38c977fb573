"""The arguments of ``pglife records``, and the claim under which it changes a folder."""

import argparse
import contextlib
import os
from collections.abc import Iterator

from pglife._cli.records import accept, drop, prune
from pglife._errors import UsageError
from pglife._rendezvous.values import Variables
from pglife._resume import listing, records
from pglife._resume.disk import homes
from pglife._resume.disk.claims import Claims
from pglife._storage.location import Location
from pglife._text import shown

_VARIABLE = "PGLIFE_FOLDER"


def run(arguments: argparse.Namespace) -> int:
    """Run the action that the arguments name, and return the exit code."""
    folder, stage = _folder_and_stage(arguments)
    try:
        if arguments.action == "export":
            from pglife._cli.records import export

            return export.run(
                folder,
                stage,
                arguments.names,
                record=arguments.record,
                output=arguments.output,
                overwrites=arguments.force,
            )
        if arguments.action == "prune":
            prune.require_records(folder)
            with _claimed(folder) as claims:
                return prune.run(folder, claims, is_confirmed=arguments.yes)
        listing.of_stage(folder, stage)  # Nothing is written to a folder without such records.
        with _claimed(folder) as claims:
            if arguments.action == "accept":
                return accept.run(folder, stage, record=arguments.record)
            return drop.run(
                folder,
                stage,
                claims,
                record=arguments.record,
                after=arguments.after,
                is_confirmed=arguments.yes,
            )
    except BrokenPipeError:
        raise
    except OSError as error:
        raise records.unusable(folder, error) from None


def _folder_and_stage(arguments: argparse.Namespace) -> tuple[Location, str]:
    """Return the folder and the stage. With one word too few, the environment names the folder."""
    words = [each for each in (arguments.first, arguments.second) if each is not None]
    needs_stage = arguments.action != "prune"
    if len(words) == (2 if needs_stage else 1):
        return listing.existing_folder(words[0], "FOLDER"), words[-1] if needs_stage else ""
    default = Variables(os.environ).text(_VARIABLE)
    usage = f"pglife records {arguments.action} FOLDER{' STAGE' if needs_stage else ''}"
    if needs_stage and (not words or _may_be_a_folder(words[0])):
        raise UsageError(f"a stage is missing. Give the folder and the stage: {usage}")
    if not default:
        after = f" before {shown(words[0])}" if words else ""
        raise UsageError(f"a folder is missing{after}. Set {_VARIABLE}, or give it: {usage}")
    return listing.existing_folder(default, _VARIABLE), words[0] if needs_stage else ""


def _may_be_a_folder(word: str) -> bool:
    return ":/" in word or os.path.isdir(os.path.join(word, homes.BOOKKEEPING))


@contextlib.contextmanager
def _claimed(folder: Location) -> Iterator[Claims]:
    """Claim the folder, since a live job would go on writing the records that it has found."""
    with contextlib.closing(Claims(os.urandom(8).hex())) as claims:
        claims.hold(folder)
        yield claims
