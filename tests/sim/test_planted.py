"""The simulator can fail: it finds each bug that is planted in the protocol's source."""

import inspect
import re
import textwrap
from typing import NamedTuple

import pytest

from pglife._core import (
    barrier,
    blame,
    cuts,
    entry,
    leaving,
    life,
    pacing,
    parting,
    queue,
    record_protocol,
    share,
    shielding,
    steps,
    stopping,
    strict,
    supervision,
)
from pglife._core.connecting import Connecting
from pglife._core.job import Job
from pglife._core.loop import Loop
from pglife._core.overdue import Overdue
from pglife._core.scope import Plan
from pglife._core.strict import Comparisons
from pglife._core.transfer_agreement import TransferAgreement
from tests.sim import search
from tests.sim.scheduler import Violation


class Bug(NamedTuple):
    function: object
    right: str
    wrong: str
    scenario: str
    finding: str
    size: int = 2
    fault: str = ""  # to try at each step, where seeds would take long to hit the right one
    also: tuple = ()  # a second function, with its right and wrong text


# Each of these puts back a race that release 0.1.1 has.
RACES = {
    "an exit during entry counts as success": Bug(
        blame.interrupt,
        "if not is_new_error(job, error):",
        "if is_success(error) or not is_new_error(job, error):",
        "stage",
        "it took|says|wait",
        fault="handler-exits",
        also=(life.leave, "scope.phase is Phase.RUNNING and ", ""),
    ),
    "an exception after the go-ahead is not held": Bug(
        entry.go_ahead,
        "if result == WITHDRAWN:\n            raise",
        "if True:\n            raise",
        "stage",
        "it took|says|left",
    ),
    "ranks do not compare the groups that they have kept": Bug(
        entry._compare_requests,
        " and all(each == reusable.encode() for each in firsts)",
        "",
        "reuse",
        "TransportError",
    ),
    "an aborted outer group fails its stage": Bug(
        cuts.cut, "if len(s.plan.ranks) == len(members)", "if False", "outer_group", "next stage"
    ),
    "a shared value is unpickled after the verdict": Bug(
        life._finish,
        "each.commit(job, scope, votes)",
        "leaving.vote(job, scope, stop); each.commit(job, scope, votes)",
        "share_unreadable",
        "succeeded, and one raised",
    ),
    "a later death replaces the cause": Bug(
        life._after_failure,
        "blame.to_raise(scope, own, failure)",
        "blame.to_raise(scope, own, job.failure or failure)",
        "busy",
        "disagree",
        3,
    ),
    "a death is reported under the innermost stage of another part": Bug(
        Job.stage_of, " if rank in each.plan.ranks", "", "split", "not in that stage"
    ),
    "Ctrl-C after a success waits for acknowledgements": Bug(
        life.leave,
        "if failure := scope.failure:",
        "if failure := scope.failure or (outcome and blame.describe(job, scope, outcome)):",
        "stage",
        "it took",
    ),
    "Ctrl-C abandons the thread that connects": Bug(
        Connecting._run, "if scope.held is not None:", "if True:", "stage", "has left|it took"
    ),
    "only the last signer concludes a barrier": Bug(
        barrier._look,
        "return _conclude(job, barrier, int(total or 0), within)",
        "return None",
        "barrier",
        "without a bound",
        fault="freeze",
    ),
    "a large value has no bound": Bug(
        entry.gather,
        "max(plan.timeout, job.grace)",
        "1e999",
        "share",
        "without a bound",
        fault="freeze",
    ),
    "a break has no bound": Bug(
        Loop.tell_others, "BRIEFLY / 2", "1e999", "lockstep", "hold the liveness thread"
    ),
    "a group's timeout is ignored": Bug(
        Plan.limits, " if self.group_limit else", " if False else", "late_for_a_group", "it gave"
    ),
    "a finished loop keeps its keys": Bug(
        Loop._end, ", discard=self.keys()", "", "lockstep", "keys are left|it gave"
    ),
}

OTHERS = {
    "the last writer of a verdict wins": Bug(
        Job.fail,
        "(verdict,) = self.store.call(ops.claim(keys.verdict(scope.key), offer), within=within)",
        "self.store.call(ops.put(keys.verdict(scope.key), verdict := offer), within=within)",
        "retry",
        "disagree|failed, and",
    ),
    "a failure notifies nobody": Bug(
        Job.fail, "if verdict == offer:", "if False:", "busy", "says|it took|disagree"
    ),
    "a failure wakes no wait": Bug(
        Job.accept, "self.store.wake()", "pass", "barrier", "it took|disagree"
    ),
    "a barrier lets go one rank early": Bug(
        barrier._conclude,
        "count < len(barrier.ranks)",
        "count < len(barrier.ranks) - 1",
        "stage",
        "it took|disagree|keys are left|says",
    ),
    "one vote is enough for a retry": Bug(
        leaving.acknowledge,
        "objects=not retry",
        "objects=False",
        "retry",
        "swallowed|it took|disagree|says",
    ),
    "a victim does not wait for the real cause": Bug(
        blame._await_verdict,
        "if not scope.failed.wait(2 * BRIEFLY):",
        "if False:",
        "stage",
        "TransportError",
    ),
    "a stage's keys go before the others have left": Bug(
        leaving.depart,
        "parent.leftover_keys = own, last",
        "job.store.call(*map(ops.delete, own + last), within=1)",
        "stage",
        "it took|disagree|says|keys are left",
    ),
    "a failed stage's keys stay": Bug(
        leaving.depart, ", discard=last", "", "busy", "keys are left"
    ),
    "a source that exits shares nothing in silence": Bug(
        share.Share.prepare,
        "if self.is_leaving:",
        "if False:",
        "share",
        "given",
        fault="handler-exits",
    ),
    "an entry that others have abandoned is not made again": Bug(
        entry.is_passed_over, "bool(found)", "False", "ctrl_c_between_stages", "says|it gave"
    ),
    "a held exception is dropped": Bug(
        life._with_held, "is None:\n", "is None or True:\n", "stage", "swallowed", fault="ctrl-c"
    ),
    "a record has its manifest before every share is written": Bug(
        record_protocol.write,
        "draft.write(shares[0]), *map(draft.receive, others)]",
        "draft.write(shares[0])]",
        "resume",
        "not whole",
    ),
    "the records before go although another job has taken the folder": Bug(
        record_protocol.write,
        "draft.publish()\n        draft.confirm()",
        "draft.publish()",
        "taken_over",
        "has been lost",
    ),
    "a record has its manifest before it is sealed": Bug(
        record_protocol.write,
        "draft.seal(",
        "draft.publish() or draft.seal(",
        "resume",
        "not whole|KeyError",
    ),
    "the last record goes before the next is whole": Bug(
        record_protocol.write,
        "    try:\n",
        "    try:\n        draft.prune()\n",
        "resume",
        "has been lost",
    ),
    "each member goes by its own objection to a record": Bug(
        record_protocol.consult,
        'gather("compared", own, record_store.weigh)',
        "own",
        "stale_record",
        "skips a stage",
        fault="raise",
    ),
    "a save follows a fetch that cannot be put back": Bug(
        pacing.step, "if is_late else", "if False else", "stop_and_save", "not whole"
    ),
    "a request to stop stays on its rank": Bug(
        stopping.learn, "if request:", "if False:", "stop", "never stopped", fault="raise"
    ),
    "non-members are not told of a stop": Bug(
        life._finish,
        "leaving.vote(job, scope, stop)",
        "leaving.vote(job, scope, ())",
        "stop",
        "disagree",
    ),
    "a body that has exited is recorded as finished": Bug(
        life._finish, " or error is not None", "", "resume", "not whole", fault="handler-exits"
    ),
    "a rank that has left a protected world counts as lost": Bug(
        parting.without_farewell, "not found[rank].is_farewell", "True", "protected", "says"
    ),
    "a lost store fails a protected world": Bug(
        Job._lose_store,
        "not self.policy.survives_its_store",
        "True",
        "protected",
        "has failed the script",
    ),
    "the rank that waits for one that has left is blamed": Bug(
        blame._desertion, "if own else", "if False else", "deserted", "says|raised"
    ),
    "two teams take one item": Bug(
        queue._take, '"taken")', '"taken" + plan.space)', "map_on_two_teams", "ran twice"
    ),
    "a SIGTERM is obeyed before all ranks are willing": Bug(
        Overdue.look, "count >= job.size", "count", "overdue", "during a save"
    ),
    "a map swallows a handler's exception": Bug(
        queue._of_the_item, "is_the_items and", "", "map_on_one_team", "swallowed"
    ),
    "a transfer does not compare its tensors": Bug(
        TransferAgreement.require_same,
        "theirs == mine",
        "True",
        "transfer_of_another_shape",
        "differ",
    ),
    "a loop's stop notifies nobody": Bug(
        Loop._tell, "call(*job.notify(members))", "pass", "lockstep", "it took|says"
    ),
    "a stop ends the step before its own": Bug(
        Loop._is_off, " and self._stop[0] == self.steps + 1", "", "lockstep", "it gave|took|says", 3
    ),
    "a deadline does not wait for a paused store": Bug(
        supervision.tend, "late > job.pause or", "True or", "paused_host", "no answer"
    ),
    "any() ignores the flag": Bug(steps.any_of, "if flag else", "if False else", "any_of", "gave"),
    "a call that differs is launched": Bug(
        Comparisons.same_call, "first != mine and", "False and", "strict_and_unlike", "launched"
    ),
    "the keys of an old comparison stay": Bug(
        strict._offer, ", after=deletes", "", "strict", "keys are left"
    ),
    "a cut of the stage's own group vetoes its retry": Bug(
        blame.may_retry, " if each is not scope", "", "retry_after_a_slow_abort", "it gave"
    ),
    "a signal while an entry is planned is kept from the others": Bug(
        life._plan, " or is_from_a_handler(error)", "", "planning", "says", fault="handler-raises"
    ),
    "an abort does not wait until the others are shielded": Bug(
        shielding.await_peers,
        "if not shield.is_needed",
        "if True",
        "abort_on_a_device",
        "garbage",
        3,
    ),
    "the keys of a shield stay": Bug(
        shielding.declare,
        "shield.owner.written_keys.update",
        "list",
        "abort_on_a_device",
        "keys",
        3,
    ),
    "a first call does not wait for its peers": Bug(
        steps.first_call, " or wait(", " or 1 or wait(", "failure_before_a_first_call", "alone"
    ),
    "a stage is not torn down": Bug(
        life._tear_down, "groups.tear_down()", "pass", "stage", "has left a group"
    ),
}
BUGS = RACES | OTHERS


def plant(patch, function, right, wrong):
    source, names = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
    assert source.count(right) == 1, "the protocol has changed, so plant this bug anew"
    exec(compile(source.replace(right, wrong), function.__code__.co_filename, "exec"), names)
    patch.setattr(function, "__code__", names[function.__name__].__code__)


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_bug_is_found_and_its_seed_replays(bug, monkeypatch):
    where = bug.scenario, bug.size
    runs = (
        search.faulted(*where, 0, [bug.fault]) if bug.fault else search.seeded(*where, range(500))
    )
    with monkeypatch.context() as patch, search.quickly():
        for edit in filter(None, (bug[:3], bug.also)):
            plant(patch, *edit)
        with pytest.raises(Violation, match=bug.finding) as found:
            list(runs)
        seed = str(found.value).split()[-1]
        with pytest.raises(Violation, match=f"({bug.finding}).*\n.* {re.escape(seed)}$"):
            search.replay(seed)
    search.replay(seed)  # which is harmless without the bug
