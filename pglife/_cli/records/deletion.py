"""How ``drop`` and ``prune`` show what they will delete, ask, and delete it.

A kill at any point leaves each call's newest record with all that it needs, or no record at all. So
a call's records go from the oldest to the newest, and its files after the last of them.
"""

import sys
from collections.abc import Collection, Sequence

import attrs

from pglife._cli import folder as status
from pglife._cli.style import counted
from pglife._resume import records
from pglife._resume.disk import homes
from pglife._resume.disk.claims import Claims
from pglife._resume.listing import Home
from pglife._storage.location import Location
from pglife._text import one_line


@attrs.frozen
class Deletion:
    """Whole homes to delete, and what becomes of the files of their ``Stage.folder``."""

    doomed: Sequence[Home]
    leftovers: Sequence[Location]  # homes that have no record
    files: Sequence[Location]  # the folders of files that go too
    spared: Collection[Location]  # those that stay, since a remaining record names them

    @classmethod
    def of(
        cls, everything: Sequence[Home], doomed: Sequence[Home], leftovers: Sequence[Location] = ()
    ) -> "Deletion":
        """Plan the deletion of some of the folder's homes."""
        going = {each.path for each in doomed}
        remaining = [home for home in everything if home.path not in going]
        needed = {each.files for home in remaining for each in home.records}
        touched = {each.files for home in doomed for each in home.records}
        touched |= {each / homes.FILES for each in (*going, *leftovers)}
        present = sorted((each for each in touched if each.is_folder()), key=str)
        return cls(
            doomed=doomed,
            leftovers=[each for each in leftovers if each / homes.FILES not in needed],
            files=[each for each in present if each not in needed],
            spared=[each for each in present if each in needed],
        )

    def show(self, folder: Location, everything: Sequence[Home]) -> None:
        print(f"This deletes from {one_line(str(folder), 1000)}:")
        if chosen := [each for home in self.doomed for each in home.records]:
            print(status.table_of(everything, chosen))
        for each in self.leftovers:
            print(f"  {each.name}, which holds no record")
        for each in self.files:
            count = counted(sum(1 for _ in each.walk()), "file")
            print(f"  the stage.folder {each.parent.name}/{each.name}, with {count}")
        for each in self.spared:
            print(f"The stage.folder {each.parent.name}/{each.name} stays for another record.")

    def carry_out(self) -> None:
        paths = [*(each.path for each in self.doomed), *self.leftovers]
        for home in paths:
            for each in reversed(list(homes.records_in(home))):
                delete_record(each)
        for each in self.files:
            each.remove_tree()
        for home in paths:
            if home / homes.FILES not in self.spared:
                home.remove_tree()
                continue
            for name in set(home.names()) - {homes.FILES}:
                (home / name).remove_tree()
        for each in self.files:
            if not each.parent.names():  # Only its files had outlasted that home.
                each.parent.remove_tree()
        print(f"Deleted {counted(sum(len(each.records) for each in self.doomed), 'record')}.")


def delete_record(path: Location) -> None:
    """Delete a record, in such a way that what a kill leaves of it is no record."""
    if path.name == records.STARTED:
        # A manifest that had lost the inputs beside it would let any call go on with the files.
        while manifest := records.manifest_of(path):
            manifest.remove()
    homes.delete(path)
    path.parent.sync()


def is_agreed(folder: Location, claims: Claims, *, is_confirmed: bool) -> bool:
    """Ask whether to delete. Raise if a job has taken the folder while the question stood."""
    if not is_confirmed:
        print("Delete? [y/N] ", end="", flush=True)
        answer = sys.stdin.readline() if sys.stdin else ""
        if answer.strip().lower() not in ("y", "yes"):
            print("\nNothing was deleted. Answer y, or give --yes.")
            return False
    claims.confirm(folder)
    return True
