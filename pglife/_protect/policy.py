"""The rules for a protected script, which never asked for those of a stage."""

from pglife._policy import Policy

PROTECTED = Policy(
    shares_its_address=True,
    hint_for_plain_ranks=" Every rank must be under `pglife run`, or call pglife.protect().",
    hint_at_later_meeting=" A rank that has exited since the last init will never come.",
    directs_torch=False,
    survives_its_store=True,
    # The script may save in an `except` or a `finally`, for which it needs its groups.
    leaves_ctrl_c_to_the_script=True,
    patience_after_ctrl_c=8,
    leaves_together=False,
    stage_expression="pglife.current()",
    instead_of_syncing="Never sync in",
    suggests_join=True,
    suggests_a_stage=False,
)
