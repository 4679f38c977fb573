"""The rules under which a job runs, wherever those of a protected script differ from a stage's.

The defaults are a stage's. ``_protect/policy.py`` has the other set. Code elsewhere asks for the
one rule that concerns it, and never whether the job is protected.
"""

import attrs


@attrs.frozen(kw_only=True)
class Policy:
    """One job's rules, which never change while it runs."""

    # --- Meeting.
    # Another init may follow at the same address, with other ranks or another size.
    shares_its_address: bool = False
    # A rank adds these when it logs a long wait to meet: the first if some process there shows
    # that it runs without pglife, and the second at any init but the first.
    hint_for_plain_ranks: str = ""
    hint_at_later_meeting: str = ""

    # --- Running.
    # pglife may change what torch does, such as a group's name or a save's group.
    directs_torch: bool = True
    # The job goes on, unwatched, when its store is gone.
    survives_its_store: bool = False
    # The first Ctrl-C is left to code that catches KeyboardInterrupt.
    leaves_ctrl_c_to_the_script: bool = False
    # After Ctrl-C, a collective gets this many times `timing.blocked_after` to finish.
    patience_after_ctrl_c: int = 1

    # --- Leaving.
    # The ranks leave through a barrier. If not, each leaves a farewell and goes.
    leaves_together: bool = True

    # --- The words of a report's remedy.
    stage_expression: str = "stage"  # how the user's code gets the stage
    instead_of_syncing: str = "Leave syncing to the stage's exit, not to"
    # The remedy for uneven batches names DDP's join().
    suggests_join: bool = False
    # The remedy for one rank's long work is a stage of its own.
    suggests_a_stage: bool = True


STAGES = Policy()
