"""The rules under which a job runs, wherever those of a protected script differ from a stage's.

The defaults are a stage's. ``_protect/policy.py`` has the other set. Code elsewhere asks for the
one rule that concerns it, and never whether the job is protected.
"""

import attrs


@attrs.frozen(kw_only=True)
class Policy:
    # --- Meeting.
    # Whether another init may follow at the same address, with other ranks or another size.
    shares_its_address: bool = False
    # What a rank adds when it logs a long wait to meet, at its first init and at a later one.
    hint_at_first_meeting: str = ""
    hint_at_later_meeting: str = ""

    # --- Running.
    # Whether pglife may change what torch does, such as a group's name or a save's group.
    directs_torch: bool = True
    # Whether the job goes on, unwatched, when its store is gone.
    survives_its_store: bool = False
    # Whether the first Ctrl-C is left to code that catches KeyboardInterrupt.
    leaves_ctrl_c_to_the_script: bool = False
    # How many times `timing.blocked_after` a collective gets to finish after Ctrl-C.
    patience_after_ctrl_c: int = 1

    # --- Leaving.
    # Whether the ranks leave through a barrier. If not, each leaves a farewell and goes.
    leaves_together: bool = True

    # --- The words of a report's remedy.
    stage_expression: str = "stage"  # how the user's code gets the stage
    instead_of_syncing: str = "Leave syncing to the stage's exit, not to"
    suggests_join: bool = False  # whether to name DDP's join() for uneven batches
    suggests_a_stage: bool = True  # whether to name a stage of its own for one rank's long work


STAGES = Policy()
