"""How one attempt of a stage with ``resume`` chooses the record that it uses.

The first member searches for candidates. Every member compares its own inputs with those of each
candidate, and states an *objection* if they differ. All ranks then choose the first candidate to
which nobody objects. That happens at the stage's entry for finished records, and as the ``keep``
loop begins for the records of a loop. The entry also settles whose ``Stage.folder`` the body gets.
"""

import json
import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence

import attrs
import torch

from pglife._errors import ResumeError
from pglife._resume import format1, own_folder, randomness, records, spares
from pglife._resume.body import Body
from pglife._resume.disk import amendments, homes
from pglife._resume.history import History
from pglife._resume.inputs import comparison, files, kinds, packages, seeds, watching
from pglife._resume.inputs.comparison import Comparison
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._resume.inputs.moving import Mover
from pglife._resume.reading import Reader
from pglife._resume.records import Key, Record, shown_path
from pglife._resume.search import Candidate, Finding, Search
from pglife._resume.state import Rollback, is_outcome, title_of
from pglife._storage.location import Location
from pglife._text import duration, one_line, shown, to_json

logger = logging.getLogger("pglife")

START = "random.start"  # the item that has the random state at the body's first start
_ACCEPTED = "?"  # the prefix of an objection that the user has accepted


@attrs.frozen(kw_only=True)
class Membership:
    """A rank's place in a stage."""

    member: int  # -1 on a rank that is no member
    size: int
    devices: Sequence[torch.device]


class Attempt:
    """One rank's view of the candidate records of a call, and of the one that was chosen."""

    def __init__(
        self,
        folder: Location,
        name: str,
        title: str,
        body: Body,
        history: History,
        membership: Membership,
        *,
        shares: bool,
    ) -> None:
        self.folder = folder
        self.name = name
        self.body = body
        self.history = history
        # This is the name in messages. For an item of a map, only this one has the index.
        self.title = title
        self.membership = membership
        self._shares = shares
        self.reader: Reader | None = None  # the reader of the chosen record
        self.used: Candidate | None = None  # the chosen record
        self.saved: Inputs = {}  # the inputs in the chosen record
        self.number = 0  # the N of this call's newest `progress-N`
        self._readers: dict[Candidate, Reader] = {}
        self._verified: set[Candidate] = set()
        self._search: Search | None = None
        self.is_accepted = False  # whether the user has accepted the chosen record
        self.folder_of: Candidate | None = None  # the record whose `Stage.folder` the body gets
        self.has_given_folder = False
        self._has_copied = False
        self._continued: Candidate | None = None  # the accepted record that this attempt continues
        self._drawn_earlier: set[str] = set()  # the generators that the record's run drew from

    # What the ranks have found

    def search(self, key: Key, chain: str) -> str:
        """Search the folder, and return the ``Finding`` as JSON. This runs on the first member."""
        self._search = Search(self.folder, key, self.body, self.history)
        return to_json(self._search.find(chain)).decode()

    def learn(self, finding: str, given: Iterable[tuple[str, str]], full_name: str) -> None:
        """Take in what the first member has found, and count this call in the history.

        ``given`` has the full name and the latest token of each earlier stage, on any rank.
        """
        self.full_name = full_name
        self._arguments = self.body.shown_arguments() if self.membership.member >= 0 else {}
        found = json.loads(finding)
        candidates = [Candidate(**each) for each in found["candidates"]]
        self.finding = Finding(**{**found, "candidates": candidates})
        self.home = self.finding.fresh_home
        self._given = list(given)
        history = self.history
        # This tells the call from an equal one in another folder too.
        self.call = f"{self.finding.identity} {self.folder}"
        self.is_retry = self.call in history.attempted
        history.count(self.finding.call, self.finding.count, self.folder)
        if history.may_retry:
            history.attempted.add(self.call)
        history.chain = self.finding.chain

    def candidates(self, *states: str) -> list[Candidate]:
        return [each for each in self.finding.candidates if each.state in states]

    @property
    def of_loop(self) -> list[Candidate]:
        """Return the candidates that a ``keep`` loop has written."""
        return self.candidates(records.PROGRESS, records.ENDED)

    @property
    def at_entry(self) -> list[Candidate]:
        """Return the candidates that are compared at the entry.

        Those are the finished ones, and those whose ``Stage.folder`` the body might get.
        """
        ended = [each for each in self.candidates(records.ENDED) if each.uses_folder]
        return [*self.candidates(records.FINISHED), *ended, *self.candidates(records.STARTED)]

    def _reader(self, candidate: Candidate) -> Reader:
        if candidate not in self._readers:
            membership = self.membership
            path = self.folder / candidate.home / candidate.name
            self._readers[candidate] = Reader(
                path, records.read(path), membership.member, membership.size, membership.devices
            )
        return self._readers[candidate]

    def verify(self, candidate: Candidate) -> None:
        """Check this member's share of the record's files against their checksums.

        The members must meet after this, before any of them loads the record.
        """
        if candidate not in self._verified:
            reader = self._reader(candidate)
            records.verify(reader.path, reader.record, self.membership.member, self.membership.size)
            self._verified.add(candidate)

    # Comparing

    def objections(
        self,
        candidates: list[Candidate],
        now: Inputs,
        objects: Iterable[str],
        read: Collection[str] | None = None,
    ) -> str:
        """Return this member's objection to each candidate, as JSON. An empty one is consent.

        ``now`` are this run's inputs, ``objects`` the paths of what it could load a state into, and
        ``read`` the variables whose saved values its loop would read, or None at the entry.
        """
        found = []
        for candidate in candidates:
            if candidate.accepted_in:
                found.append(_ACCEPTED)
                continue
            reader = self._reader(candidate)
            with watching.paused():
                differences = self._differences(reader, now, set(objects), read)
            if reader.is_resized and self._is_continued(candidate):
                differences.append("it had another number of ranks")  # So the accept serves.
            is_accepted = self._may_be_accepted(candidate) and self._awaits_amendment(reader)
            text = comparison.summary(differences)
            if text and self.membership.member:
                text = f"on rank {self.membership.member}, {text}"
            if text and is_accepted:
                text = _ACCEPTED + text
            found.append(self._misfit(reader) or text)
        return json.dumps(found)

    def _may_be_accepted(self, candidate: Candidate) -> bool:
        """Return whether an ``accept`` lets the call use this record as it is.

        That is never so for another call's result, nor for a record that the call would continue.
        """
        if self._is_continued(candidate) or candidate.is_for_others:
            return False
        return candidate.is_own or candidate.state == records.PROGRESS

    def _is_continued(self, candidate: Candidate) -> bool:
        """Return whether the user has accepted the candidate's work, for a call to continue it."""
        return any(e.accepted_in for e in self.finding.candidates if e.home == candidate.home)

    def _awaits_amendment(self, reader: Reader) -> bool:
        """Return whether the user has accepted the record, and this member has yet to amend it."""
        has_amended = amendments.has_amended(reader.path, self.membership.member)
        return amendments.is_accepted(reader.path) and not has_amended

    def _misfit(self, reader: Reader) -> str:
        """Return why a finished record cannot serve whatever its inputs, or an empty string."""
        record = reader.record
        if record.state != records.FINISHED:
            return ""
        if "shared" in record.items and not self._shares:
            return "it had share=True, and so kept only its first member's result"
        changes = (name for name in record.items if not name.startswith(("shared", "result")))
        own = (name for name in changes if is_outcome(name))
        is_portable = self._shares and all(map(reader.is_alike, own))
        if reader.is_resized and not (is_portable and record.has_alike_inputs):
            ranks = "ranks" if record.size > 1 else "rank"
            return f"it had {record.size} {ranks}, and now has {self.membership.size}"
        return ""

    def _differences(
        self, reader: Reader, now: Inputs, objects: set[str], read: Collection[str] | None
    ) -> list[str]:
        """Return a phrase for each input that differs from the record's."""
        record = reader.record
        member = self.membership.member
        if record.has_format_1 and not amendments.has_amended(reader.path, member):
            return [] if member else format1.differences(record, self.body)
        if reader.is_resized and member:
            return []
        saved = amendments.inputs_of(reader.path, record, member)
        if record.state == records.STARTED and not saved:
            return self._without_note(reader)
        if record.state == records.STARTED:
            saved = own_folder.without_outputs(reader.path, saved)
        if record.state == records.ENDED and read is None:
            saved = self._known_at_entry(saved, now)
            now = {name: each for name, each in now.items() if name in saved}
        this_run = Comparison(
            now=now | self.body.seeds.inputs(seeds.drawn_in(saved)),
            ignored=self.body.ignored,
            objects=objects,
            read=read or (),
            given={*self.history.given, *self._given},
            has_version=self.body.has_version,
            is_retry=self.is_retry,
            is_unfinished=record.state == records.PROGRESS,
            sizes=(record.size, self.membership.size),
        )
        return this_run.differences(saved)

    def _without_note(self, reader: Reader) -> list[str]:
        """Return the objection of a member whose inputs a record ``started`` lacks.

        If its code may ask for the folder, it would have noted them before it did any work.
        """
        is_accepted = amendments.is_accepted(reader.path)
        if self.body.may_ask_for_folder or self.is_retry or is_accepted:
            return []
        return ["its inputs are not known, since it had not asked for that folder when it ended"]

    def _known_at_entry(self, saved: Inputs, now: Inputs) -> Inputs:
        """Return those inputs of a loop that can be compared before the body has run."""
        found = {}
        for name, each in saved.items():
            if each.at_loop or each.kind in (kinds.STATE, kinds.DROPPED):
                continue
            if each.kind == kinds.CODE and name in now:
                is_same = each == now[name] or self.body.code_may_be(name, each.digest)
                found[name] = now[name] if is_same else each
            elif name in now or each.kind in (*kinds.FILES, kinds.SEED, kinds.RANDOM, kinds.GIVEN):
                found[name] = each
        return found

    def choose_at_entry(self, objections: str) -> Candidate | None:
        """Return the finished record to use. If there is none, choose the body's own folder."""
        texts = dict(zip(self.at_entry, json.loads(objections or "[]"), strict=True))
        finished = {e: texts.pop(e) for e in self.candidates(records.FINISHED)}
        is_continued = any(each.accepted_in for each in self.finding.candidates)
        if chosen := self._choose(finished, logs=not is_continued):
            return chosen
        progress = self.candidates(records.PROGRESS)
        self.folder_of = next((each for each in progress if each.is_own), None)
        if self.folder_of is None:
            self.folder_of = self._choose(texts, logs=False) or next(iter(progress), None)
        return None

    def choose(self, candidates: list[Candidate], objections: str) -> Candidate | None:
        """Return the record from which the loop goes on, if any."""
        chosen = self._choose(dict(zip(candidates, json.loads(objections), strict=True)), logs=True)
        earlier = self.folder_of
        if chosen and chosen.uses_folder:
            # A body that is already using the folder itself cannot be given a copy.
            is_in_use = self.has_given_folder and self._holder_of(earlier) == chosen.folder
            self.folder_of = attrs.evolve(chosen, is_copied=False) if is_in_use else chosen
        elif not chosen and earlier and earlier.state != records.STARTED:
            self.folder_of = None
        if self.has_given_folder and self._holder_of(earlier) != self._holder_of(self.folder_of):
            other = earlier or chosen
            assert other
            raise self._refusal(other, "what its loop begins with has changed")
        return chosen

    def _choose(self, texts: dict[Candidate, str], *, logs: bool) -> Candidate | None:
        """Return the record to use, given the objections. Every rank makes the same choice.

        Raise if none matches, and this call has unfinished work that would then be lost.
        """
        matching = [each for each, text in texts.items() if not text]
        accepted = [each for each, text in texts.items() if text.startswith(_ACCEPTED)]
        if matching or accepted:
            return (matching or accepted)[0]
        own = [each for each in texts if each.is_own]
        for each in own:
            if each.is_unfinished:
                raise self._refusal(each, texts[each])
        if own and logs and self.membership.member == 0:
            what = "runs again" if own[0].state == records.FINISHED else "runs its loop again"
            logger.warning(
                "pglife: stage %s %s, because %s.", shown(self.title), what, texts[own[0]]
            )
        return None

    def _holder_of(self, candidate: Candidate | None) -> str:
        return (
            candidate.folder if candidate and not candidate.is_copied else self.finding.fresh_home
        )

    def copy_folder(self) -> None:
        """On the first member, copy the ``Stage.folder`` of finished work that is continued."""
        source = self.folder_of
        if source and source.is_copied and self.membership.member == 0 and not self._has_copied:
            self._has_copied = True
            with watching.paused():
                own_folder.copy(self.folder / source.folder / homes.FILES, self.own_folder)

    @property
    def own_folder(self) -> Location:
        """Return the folder that ``Stage.folder`` names."""
        return self.folder / self._holder_of(self.folder_of) / homes.FILES

    def _refusal(self, candidate: Candidate, reason: str) -> ResumeError:
        reader = self._reader(candidate)
        return records.unfinished(reader.path, reader.record, self.name, reason)

    def use(self, candidate: Candidate, now: Inputs) -> None:
        """Go on from this record.

        The attempt's new records are then written to the same home, unless it continues work that
        had ended, whose records stay as they are.
        """
        self.used = candidate
        self._take_home(candidate)
        if self.membership.member < 0:
            return
        self.verify(candidate)
        reader = self._reader(candidate)
        self.reader = reader
        if self.home == candidate.home:
            numbers = (homes.number_of(each) for each in reader.path.parent.names())
            # After a rollback, what was deleted since a dropped record must not pass for newer.
            deleted = (number for number, _, _ in homes.deleted_in(reader.path.parent))
            self.number = max([*numbers, *deleted], default=0)
        member = min(self.membership.member, reader.record.size - 1)
        self.saved = amendments.inputs_of(reader.path, reader.record, member)
        # The values hold the paths of the run that wrote them, whatever has been amended since.
        reader.mover = Mover(reader.record.inputs_of(member), now, self.folder)
        is_marked = self._may_be_accepted(candidate) and amendments.is_accepted(reader.path)
        self.is_accepted = is_marked or bool(candidate.accepted_in)
        takes_new_inputs = is_marked or candidate.has_format_1
        own = self.membership.member
        with watching.paused():
            if candidate.accepted_in:
                self.saved = self._amended(now)
                self.copy_folder()
                source = self.folder / candidate.folder / homes.FILES
                self.saved = files.in_a_copy(self.saved, source, self.own_folder)
            elif takes_new_inputs and not amendments.has_amended(reader.path, own):
                self.saved = self._amended(now)
                amendments.amend(reader.path, own, self.saved)
        self.body.files.take_over(self.saved, now)
        self._drawn_earlier = set(seeds.drawn_in(self.saved))
        if self.membership.member == 0:
            self._log_use(reader)
            self._log_other_versions(reader.record.inputs_of(0), now)

    def _take_home(self, candidate: Candidate) -> None:
        """Make the candidate this call's, and choose the home for new records."""
        self.history.use(self.folder / candidate.home)
        if candidate.accepted_in:
            self._continued = candidate
            return
        if not candidate.has_format_1:
            self.home = candidate.home
        # Nothing has changed, so an accept has no more to do. It must not serve some later call.
        for each in self.finding.candidates:
            if each.accepted_in and each.home == candidate.home and self.membership.member == 0:
                amendments.withdraw_accept(self.folder / each.home / each.accepted_in)

    def use_start(self) -> None:
        """Go on in the folder of an earlier run that has left only files there, if there is one."""
        candidate = self.folder_of
        if not (candidate and candidate.state == records.STARTED):
            return
        self._take_home(candidate)
        reader = self._reader(candidate)
        member = self.membership.member
        if member >= 0 and not candidate.accepted_in:
            saved = amendments.inputs_of(reader.path, reader.record, member)
            self.body.files.take_over(saved, self.body.inputs)
            self._drawn_earlier = set(seeds.drawn_in(saved))
        if member == 0:
            message = "pglife: stage %s goes on with the files in %s."
            logger.warning(message, shown(self.title), shown_path(self.own_folder))
            then = amendments.inputs_of(reader.path, reader.record, member)
            self._log_other_versions(then, self.body.inputs)

    @property
    def is_continuing(self) -> bool:
        """Return whether the attempt goes on from accepted work, and has no record of its own."""
        return self._continued is not None

    def settle_accept(self) -> None:
        """Withdraw the accept by which this attempt continues, now that it has a record itself."""
        continued, self._continued = self._continued, None
        if continued and self.membership.member == 0:
            marked = self.folder / continued.home / continued.accepted_in
            if marked.name == records.STARTED and not continued.is_copied:
                homes.delete(marked)  # Its files are no longer those of its inputs.
            else:
                amendments.withdraw_accept(marked)

    def refuse_to_continue(self, reason: str) -> ResumeError:
        """Withdraw an accept that cannot be followed, and return the error that says so."""
        assert self.reader
        with watching.paused():
            self.settle_accept()
        return ResumeError(
            f"stage {shown(self.name)} cannot continue from {shown_path(self.reader.path)}: "
            f"{reason}. The accept has been withdrawn, so the next run begins this call anew.",
            path=str(self.reader.path),
        )

    def changed_in_loop(self, now: Inputs) -> list[str]:
        """Return the plain values that the loop's body reads, and that are not the record's."""
        assert self.reader
        then = self.reader.record.inputs_of(0)
        return [
            name.strip()
            for name, each in now.items()
            if each.at_loop
            and each.shown
            and name in then
            and then[name].digest != each.digest
            and not name.startswith("the loop's iterable")
        ]

    def _amended(self, now: Inputs) -> Inputs:
        """Return this run's inputs, in the form in which they replace those of the record."""
        saved = self.saved
        found = now | self.body.seeds.inputs(seeds.drawn_in(saved)) | self.given_inputs()
        for name in found.keys() & saved.keys():
            loose = found[name].loose if saved[name].loose else ""
            found[name] = attrs.evolve(found[name], is_state=saved[name].is_state, loose=loose)
        return found | files.as_they_are(saved, now)

    def given_inputs(self) -> Inputs:
        """Return the inputs for this call's identity and for what earlier stages gave.

        Only the first member notes them. Repeated calls of one stage do not depend on each other.
        """
        if self.membership.member != 0:
            return {}
        tokens: dict[str, list[str]] = {}
        for stage, token in sorted(self._given):
            if stage != self.full_name:
                tokens.setdefault(stage, []).append(token)
        inputs = {"the call": Input(kinds.CALL, self.finding.identity)}
        for stage, each in tokens.items():
            inputs[f"what stage {shown(stage)} gave"] = Input(kinds.GIVEN, " ".join(each), stage)
        return inputs

    def late_inputs(self) -> Inputs:
        """Return the seeds that the body has drawn from so far, and what earlier stages gave."""
        now = seeds.states_now()
        drawn = {kind for kind in now if now[kind] != self._states[kind]} | self._drawn_earlier
        return self.body.seeds.inputs(sorted(drawn)) | self.given_inputs()

    # The body

    def restore_random(self, reader: Reader) -> None:
        """Load the record's random state, except into seeded generators that it never drew from."""
        state = reader.random_state()
        if not reader.record.has_format_1:
            state = self.body.seeds.restorable(state, self.saved)
        randomness.restore(state, self.membership.devices)

    def roll_back(self) -> Rollback | None:
        """On a retry, put the objects back as they were when the loop first began."""
        rollback = self.history.rollbacks.get(self.call)
        lost = rollback.apply() if rollback else ()
        if lost:
            raise ResumeError(
                f"stage {shown(self.name)} cannot be retried, because its loop has changed "
                f"{title_of(lost[0])}, of which no copy was kept. Make that inside the stage.",
                path=str(self.folder),
            )
        return rollback

    def begin_body(self, rollback: Rollback | None) -> None:
        """Put back the random state and the deleted files from before an interrupted loop.

        The code before the loop must draw what it drew in the run that has left the record.
        """
        devices = self.membership.devices
        if rollback:
            randomness.restore(rollback.random, devices)
        elif self.folder_of and self.folder_of.state == records.STARTED:
            note = self._reader(self.folder_of).path
            start = own_folder.random_start(note, self.membership.member)
            randomness.restore(self.body.seeds.unseeded(start), devices)
        elif earlier := self.of_loop:
            reader = self._reader(min(earlier, key=lambda each: each.is_for_others))
            is_known = self.membership.member < reader.record.size
            start = (reader.load(START) if is_known else None) or {}
            randomness.restore(self.body.seeds.unseeded(start), devices)
        for each in self.candidates(records.PROGRESS):
            with watching.paused():
                path = self._reader(each).path
                spares.put_back(path, self.membership.member, self.membership.size)
        self.start = randomness.capture(devices)
        self._states = seeds.states_now()

    def preserve_deleted_files(self) -> None:
        """Preserve each file that the loop deletes from now on.

        A later run may go on from the newest record, and needs the files that exist now.
        """
        activity = self.body.files.activity
        home = self.folder / self.home
        activity.spares = spares.Spares(
            home, self.number, self.membership.member, list(activity.written)
        )

    def template(self) -> Record:
        """Return the fields that this attempt's records share."""
        finding = self.finding
        key = Key(**finding.fresh_key)
        for each in self.used, self.folder_of:
            if each and each.home == self.home:
                key = self._reader(each).record.key
        holder = self._holder_of(self.folder_of)
        return Record(
            key=key,
            state="",
            token="",
            size=self.membership.size,
            family=finding.family,
            call=finding.identity,
            arguments=self._arguments,
            folder="" if holder == self.home else holder,
        )

    # The log

    def _log_use(self, reader: Reader) -> None:
        """Log which record the stage uses."""
        record = reader.record
        when = f"{duration(max(0, time.time() - record.written))} ago ({shown_path(reader.path)})"
        outcome = {
            records.FINISHED: f"is skipped, because it finished {when}.",
            records.ENDED: f"skips its loop, which ended {when}.",
            records.PROGRESS: f"goes on from step {records.step_of(record)}, saved {when}.",
        }[record.state]
        if self.is_continuing:
            outcome = f"takes up its loop at step {records.step_of(record)}, where it ended {when}."
        elif record.state == records.PROGRESS and homes.newest(reader.path.parent) != reader.path:
            outcome += " Its later record has weights that are not finite."
        # A map has one line for all the items that it skips.
        is_usual = self.body.item and record.state == records.FINISHED
        log: Callable[..., None] = logger.info if is_usual else logger.warning
        log("pglife: stage %s %s", shown(self.title), outcome)

    def _log_other_versions(self, then: Inputs, now: Inputs) -> None:
        """Warn that a record is from other versions of packages. A map's items warn only once."""
        changes = one_line("; ".join(packages.other_versions(then, now)), 1000)
        key = f"{self.full_name} {changes}"
        if changes and key not in self.history.told_versions:
            self.history.told_versions.add(key)
            logger.warning(
                "pglife: stage %s uses a record from other versions of packages: %s. If that "
                "changes its result, run: %s",
                shown(self.name),
                changes,
                records.command("drop", self.folder, self.name),
            )

    def log_no_record(self) -> None:
        """Log that the call has no record, and how the nearest record differs.

        This runs on the first member.
        """
        assert self._search
        stage = shown(self.title)
        folder = shown_path(self.folder)
        differences, is_progress = self._search.nearest()
        if differences:
            message = "pglife: stage %s runs from its start, because its record in %s is for %s.%s"
            command = records.command("accept", self.folder, self.name)
            advice = f" To go on from that record, stop this job and run: {command}"
            reasons = " and ".join(differences)
            logger.warning(message, stage, folder, reasons, advice if is_progress else "")
        else:
            logger.info("pglife: stage %s has no record in %s yet.", stage, folder)


def first_objections(offers: dict[int, str]) -> str:
    """Return, for each candidate, the strongest objection of any rank. The lowest wins a tie."""
    rows = [json.loads(offer) for _, offer in sorted(offers.items()) if offer]

    def weight(text: str) -> int:
        if not text:
            return 0
        return 1 if text.startswith(_ACCEPTED) else 2

    return json.dumps([max(each, key=weight) for each in zip(*rows, strict=True)])
