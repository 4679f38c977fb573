"""The name of every key in the store, with what it holds and who writes it.

A job's keys begin with ``job``, which is ``pglife/`` and a random word. The world's scope has the
key ``job/world``. The ranks of a scope that share a default group have the ``space``
``scope/part``, and the nth scope that they enter is ``space.n``. So no name of the user's is in a
key.

A scope's key is deleted only once every rank is known to have stopped reading it, since a late
``compare_set`` would bring it back. For a healthy stage that is at the next entry. The exception is
``strict``, which deletes the keys of a call 16 calls later.
"""

# Rank 0 writes the invitation here. It names the prefix of the current job.
INVITATION = "pglife/door"
# In an adopted group's store that is no TCPStore, rank 0 writes the job's store's address here.
ADDRESS = "pglife/address"


def job(nonce: str) -> str:
    return f"pglife/{nonce}"


def rendezvous_key(word: str) -> str:
    """Name the key that stands for ``INVITATION`` where jobs share a store under their prefixes.

    The first rank to come writes ``word`` to ``INVITATION`` under the script's prefix.
    """
    return f"{INVITATION}/{word}"


# The meeting


def slot(job: str, rank: int) -> str:
    """Name the key to which a rank writes its host, its ports and its devices."""
    return f"{job}/rank/{rank}"


def roster(job: str) -> str:
    """Name the meeting's result: rank 0's summary of the members, or any rank's error."""
    return f"{job}/roster"


def arrivals(job: str) -> str:
    """Name the count of the ranks that have written their slot."""
    return f"{job}/arrivals"


def counter(job: str) -> str:
    """Name the count of the ranks that have given up on the meeting."""
    return f"{job}/counter"


def readers(job: str) -> str:
    """Name the count of the ranks that have read the roster."""
    return f"{job}/readers"


def all_came(job: str) -> str:
    """Name the key by which rank 0 of a large job tells each page to sum up its slots."""
    return f"{job}/all-came"


def summary(job: str, page: int) -> str:
    """Name the summary of the page that begins at rank ``page``, which that rank writes."""
    return f"{job}/summary/{page}"


def hardware(job: str, digest: str) -> str:
    """Name the key that says which page has a machine or a GPU. A page's first rank claims it."""
    return f"{job}/hardware/{digest}"


# Waking watchers, and surveys


def inbox(job: str, rank: int) -> str:
    """Name the key that any rank writes to wake this rank's watcher. Its value means nothing."""
    return f"{job}/inbox/{rank}"


def everyone(job: str) -> str:
    """Name the key that wakes every watcher of a large job."""
    return f"{job}/inbox/all"


def rings(key: str) -> str:
    """Name the count of the writes to ``everyone``, for a client that can only poll."""
    return f"{key}/rings"


def question(job: str, detail: int) -> str:
    """Name the count of the surveys at one level of detail. Whoever asks adds to it."""
    return f"{job}/question/{detail:d}"


def answer(job: str, rank: int) -> str:
    """Name the part of a rank's last snapshot, or of its farewell, that is that rank's alone."""
    return f"{job}/answer/{rank}"


def answer_body(job: str, rank: int) -> str:
    """Name the rest of that snapshot, which is the same for ranks in the same place."""
    return f"{answer(job, rank)}/body"


def clues(job: str, rank: int) -> str:
    """Name what a rank has noted of its libraries, for the report in case gloo aborts it."""
    return f"{job}/clues/{rank}"


def to_fold(job: str) -> str:
    """Name the key by which whoever asks tells the pages which survey to fold."""
    return f"{job}/question/fold"


def fold(job: str, page: int) -> str:
    """Name the folded answers of a page, which the watcher of its first rank writes."""
    return f"{job}/fold/{page}"


# The rest of the job's own


def stop(job: str) -> str:
    """Name the signal that asks the job to stop. The first rank to get one writes it."""
    return f"{job}/stop"


def overdue(job: str) -> str:
    """Name the count of the ranks that are ready to obey a SIGTERM which nothing has taken up."""
    return f"{job}/overdue"


def prober(job: str) -> str:
    """Name the key that one watcher at a time claims, in order to look for a deadlock."""
    return f"{job}/prober"


def suspicion(job: str) -> str:
    """Name the prober's report of a cycle that a thread may yet end. A timeout shows it."""
    return f"{job}/suspicion"


def warner(job: str, space: str) -> str:
    """Name the key that one rank claims in order to warn of a stall, for as long as that lasts."""
    return f"{job}/warner{space.removeprefix(job)}"


def idle_warner(job: str) -> str:
    """Name the key that one idle rank claims, in order to ask whether all the others are too."""
    return f"{job}/idle-warner"


def relayed_warning(job: str, rank: int) -> str:
    """Name the key in which a rank whose output is hidden leaves a warning for ``rank`` to log."""
    return f"{job}/relayed-warning/{rank}"


def trace(job: str) -> str:
    """Name the key to which the ranks on other hosts append their events for the timeline."""
    return f"{job}/trace"


def doctor(job: str, step: str) -> str:
    """Name the barrier to which each rank brings its findings for a step of ``pglife doctor``."""
    return f"{job}/doctor/{step}"


# A scope's own, for all the ranks that enter it


def world(job: str) -> str:
    return f"{job}/world"


def child(space: str, number: int) -> str:
    """Name the nth scope that the ranks of a space enter."""
    return f"{space}.{number}"


def is_inside(key: str, scope: str) -> bool:
    return key.startswith(f"{scope}/")


def barrier(scope: str, name: str) -> str:
    """Name a barrier that happens once in a scope, or once for a group.

    - ``entry`` and ``exit``, whose result is the verdict.
    - ``finished`` comes before a commit, and ``share`` before the ranks connect to share results.
    - ``ack`` has the votes on a retry, and ``left`` who has gone. Others sign for a lost rank.
    - ``devices`` compares the ranks' devices, and ``start`` a map's seeds and history.
    - ``history``, ``finding``, ``compared`` and ``inspected`` choose a record to resume from.
    - A group's ``connected`` counts who has connected, and its ``shielded`` precedes an abort.

    ``shared`` and ``bridge-RANKS`` are no barriers, but the spaces of pglife's own groups.
    """
    return f"{scope}/{name}"


def part_of(barrier: str, name: str) -> str:
    """Name one of a barrier's keys. ``Barrier`` says which there are."""
    return f"{barrier}/{name}"


def verdict(scope: str) -> str:
    """Name the scope's outcome. The last rank to finish claims it, or any that has a failure."""
    return part_of(barrier(scope, "exit"), "result")


def reusable_group(scope: str) -> str:
    """Name the key that says which group the first rank to enter could reuse."""
    return f"{scope}/reusable"


def abandoned(scope: str) -> str:
    """Name the key to which a rank appends its request if its own exception ends its entry."""
    return f"{scope}/abandoned"


def tally(scope: str, count: str) -> str:
    """Name one of a map's counts of items. The first member of each team adds to them."""
    return f"{scope}/tally/{count}"


def expiring(scope: str) -> str:
    """Name the key that the first rank to notice a timeout claims, in order to report it."""
    return f"{scope}/expiring"


def first_report(scope: str) -> str:
    """Name the key that says which report of a protected world was printed first."""
    return f"{scope}/first-report"


def announcer(scope: str) -> str:
    """Name the key that one rank claims in order to print the failure of a protected world."""
    return f"{scope}/announcer"


# Those of the members that share a default group


def space(scope: str, part: int) -> str:
    return f"{scope}/{part}"


def step(space: str, series: str, number: int | str) -> str:
    """Name the nth barrier or comparison of a series, or the one for the group with this name.

    - ``barrier``, ``length``, ``keep`` and ``loopN`` serve ``Stage.barrier`` and ``lockstep``.
    - ``group`` serves ``new_group``, and ``model`` compares the tensors of ``Stage.ddp``.
    - ``transfer-CALL`` serves ``Stage.transfer``, among the ranks of its parts.
    - A lane's ``first`` precedes a call that makes a communicator.
    - A lane's ``call`` and a scope's ``replica-GROUP`` are the comparisons of ``strict``.
    - A scope's ``drift-GROUP`` holds the samples of a DDP model that are compared without it.
    """
    return f"{space}/{series}/{number}"


def group(space: str, name: str) -> str:
    """Name the prefix of the keys that belong to one process group."""
    return f"{space}/{name}"


def cuts(space: str) -> str:
    """Name the key to which whoever cuts a group appends that group and the cause."""
    return f"{space}/cuts"


def for_torch(space: str) -> str:
    """Name the prefix under which the backends keep their own keys."""
    return f"{space}/torch/"
