"""How often pglife looks, and how long it waits, wherever no option says so.

The code reads ``timing`` at the time of use, so that a test can quicken a process. A shorter pace
only makes pglife look sooner. A shorter patience makes it give up on a peer that is merely busy.

The defaults of options, such as ``grace``, are beside those options. ``BRIEFLY`` is in
``_core/job.py``, since its type carries a meaning as well as its value.
"""

import attrs


@attrs.define
class Timing:
    """The intervals and time limits, each in seconds."""

    # --- Pace: how often pglife looks at something, and how long it lets something last first.

    # The watcher looks at the user's thread this often.
    watcher_tick: float = 0.2
    # A rank stands still this long before it probes for a deadlock. The gaps then grow.
    first_probe: float = 0.3
    # The gap between two probes grows up to this.
    longest_probe_gap: float = 10.0
    # This is added to that gap for each rank, so that probes never keep the store busy.
    probe_gap_per_rank: float = 0.002
    # The two rounds of a proof, which must find the ranks in the same waits, are this far apart.
    between_probe_rounds: float = 0.2
    # A wait must last this long before its rank counts as blocked.
    blocked_after: float = 0.05
    # Another thread's wait must last this long, since it may be saving through an outer group.
    other_thread_blocked_after: float = 1.0
    # A healthy rank often waits this long for its device.
    device_step: float = 1.0
    # After a failure, a thread must stand in a call of torch this long to count as blocked in it.
    device_blocked_after: float = 0.3
    # The liveness thread sleeps no longer than this.
    liveness_tick: float = 1.0
    # A rank looks this often at whether all are ready to obey a SIGTERM that nothing has taken up.
    overdue_look: float = 0.25
    # An operation on a device must be this old before it counts as held up in the queue.
    queued_after: float = 0.1
    # A thread's CPU time is watched this long, to tell whether it computes.
    cpu_sample: float = 0.03
    # A waiting rank looks this often at the loops that it has open.
    loop_check: float = 0.1
    # After this, a rank in a tree tells those that it waits for, and looks at its loops.
    tree_nudge: float = 0.1
    # The main thread blocks no longer than this at a time. The kernel may give a signal to another
    # thread, and so not wake the main one.
    signal_tick: float = 0.1
    # The pause between two looks at something that sends no notice is no longer than this.
    poll: float = 0.05
    # The guardian of a local job looks for its parent this often.
    guardian_tick: float = 0.2
    # It lists the processes that the job's ranks have started this often.
    guardian_census: float = 5.0
    # The pause between two tries to meet grows up to this.
    longest_meeting_retry: float = 0.25
    # Rank 0 looks this often for a rival at its address, while it waits for the others.
    rival_search_gap: float = 0.5
    # A rank's time is sampled this often, on average, in a young stage, which has few samples yet.
    early_sample: float = 0.1
    # It is sampled this often in an older stage.
    later_sample: float = 0.25
    # It is sampled this often while a timeline is recorded.
    traced_sample: float = 0.02
    # A stage counts as young for this long.
    young_stage: float = 8.0
    # After this, older samples count for half.
    sample_half_life: float = 600.0
    # A rank's pace is judged only on samples that cover this long.
    shortest_pace_window: float = 2.0
    # The gap between two looks for a slow rank grows up to this.
    longest_slow_rank_gap: float = 300.0
    # A timeline omits shorter waits, or a lockstep loop would add an event for every step.
    shortest_traced_wait: float = 0.001
    # A timeline is brought up to date this often, for a job that a signal kills.
    trace_flush: float = 0.5
    # A map's tally is drawn this often on a terminal.
    progress_drawn: float = 0.5
    # A map's tally is written this often to a log.
    progress_logged: float = 10.0
    # `pglife status --watch` refreshes its screen this often.
    status_refresh: float = 1.0

    # --- Patience with other ranks, which may be busy.

    # A report waits this long to hear where each rank is. With torch loaded, one garbage collection
    # can hold a rank's watcher for half of that.
    report_answers: float = 0.8
    # A probe waits this long to hear which ranks are blocked.
    probe_answers: float = 0.3
    # Each round of the proof of a deadlock, which reads flight recorders, waits this long.
    proof_answers: float = 3.0
    # Once a deadlock is proven, a rank that its ranks await gets this long to come to a wait.
    taking_sides: float = 1.0
    # After a death, the other ranks get this long to say what they had posted.
    death_answers: float = 0.3
    # A look for a slow rank waits this long for answers. After that, a rank counts as silent.
    slow_rank_answers: float = 2.0
    # `pglife status` waits this long, since it has the ranks read flight recorders that may be
    # full.
    status_answers: float = 1.2
    # This is added to each of those waits for each rank that is asked.
    answers_per_rank: float = 0.002
    # A page's answers get this long to be folded. That leaves half of the shortest survey to read
    # each rank.
    folding: float = 0.15
    # A rank gets this long to free a device that is stuck, beyond the time that its own work gets.
    device_release: float = 5.0
    # A rank that waits for the members to be shielded looks this often for any that have gone.
    shield_look: float = 0.5
    # Once the store is gone, the other members get this long to shield themselves from an abort.
    shield_without_store: float = 2.0
    # Any other cause of a broken connection gets this long to come to light.
    real_cause: float = 0.3
    # An abort waits this long for peers that are still connecting.
    connecting_peers: float = 10.0
    # It waits only this long for a connecting peer that has probably gone.
    lost_connecting_peer: float = 0.5
    # A rank that has already made the stage time out gets this much further time.
    latecomer: float = 0.2
    # A report of strict mode waits this long for the calls of later ranks.
    strict_gathering: float = 1.5
    # Ranks that are blocked on this one get this long to find that it has left.
    proof_of_leaving: float = 1.5
    # A rank waits up to this long for the one that has failed to exit first.
    culprit_exit: float = 5.0
    # One try to meet gives the other end this long to answer.
    meeting_answer: float = 2.0
    # Rank 0 listens on loopback only for this long, where nothing but its address suggests one
    # host.
    loopback_only: float = 5.0
    # Rank 0 leaves a failed meeting's store up this long, for the others to read why it failed.
    failed_meeting: float = 1.5
    # A protected script waits this long for a port that a stranger holds.
    port_release: float = 2.0
    # The last job's ranks get this long to exit and free a folder.
    folder_release: float = 3.0
    # A world that closes waits this long for the storage to take its claims back.
    claim_release: float = 15.0
    # Another host gets this long to see a folder. gcsfuse remembers a missing one for 5 s.
    folder_visibility: float = 8.0
    # A job changes the file beside its claim on a folder this often.
    claim_beat: float = 5.0
    # If that file stays the same for this long, a job on another host may take the folder over.
    claim_silence: float = 30.0
    # The history's thread notes this often where the user's thread is.
    history_tick: float = 0.5
    # Rank 0 leaves a sign of life in the job's folder this often.
    history_beat: float = 10.0
    # The other ranks get this long to add their stacks to a report.
    history_peers: float = 0.5
    # A task of the history that has taken this long may hang, so no rank waits for it any more.
    history_task: float = 2.0
    # An object store's transient errors are retried for this long.
    storage_outage: float = 120.0
    # A loop that was given no `save_every` lets at least this much time pass between two saves.
    save_every: float = 60.0
    # A replay logs how far it has come this often.
    replay_report: float = 5.0

    # --- Patience with the store.

    # A client gets this long to connect and send a request. By then the kernel has given up on a
    # host.
    store_connect: float = 30.0
    # torch's own client gets this long to connect.
    torch_store_connect: float = 10.0
    # The store gets this long to confirm that a wait has ended.
    store_cancel: float = 0.25
    # Each request gets this long in the trial of whether pglife's client can speak to torch's
    # store.
    store_trial: float = 2.0
    # The store gets this long to answer `pglife status`.
    status_store: float = 0.5

    # --- Patience with torch and its backends.

    # Work that may be about to finish gets this long.
    work_finishing: float = 0.1
    # Within this, a device's backend reports work that has finished.
    device_reporting: float = 1.5
    # A rank's queued work gets this long to finish, before the rank tells the others of its
    # exception.
    queued_before_failure: float = 3.0
    # Queued work gets this long to finish, or be reported, before it is aborted. NCCL2 reports once
    # a second.
    device_settling: float = 1.2
    # Reading the tensors from a device whose queue is stuck may take this long, unless `grace`
    # allows more.
    device_sample: float = 2.0
    # A group that has nothing to wait for gets this long to shut down or abort.
    quick_shutdown: float = 1.0
    # A group that the user destroys in a stage gets this long. Its shutdown then goes on in the
    # background.
    users_shutdown: float = 5.0
    # A protected script's group gets this long to shut down as the process exits.
    shutdown_at_exit: float = 5.0
    # A group's destructor that takes longer has a stranded operation, and is left to it.
    group_destructor: float = 1.0
    # The trial of what gloo can do on this release of torch may take this long.
    backend_trial: float = 5.0
    # A protected script may count on a side group's timeout that is shorter than this.
    deliberate_timeout: float = 60.0

    # --- Patience with other threads and processes.

    # After this, a call on another thread may be waiting for a lock that this thread holds.
    held_lock: float = 1.0
    # A stuck rank gets this long to say where it is, before an unhandled SIGTERM kills it.
    last_word: float = 2.0
    # Python gets at least this long to take its modules apart, before that counts as a hang.
    interpreter_exit: float = 30.0
    # A DataLoader's worker gets this long to say where it is.
    loader_answer: float = 0.3
    # The process of an `async_save` gets this long to die.
    saver_exit: float = 10.0
    # A signal may reach the launcher this much earlier than it reaches the rank.
    straggling_signal: float = 0.2
    # Spawned ranks get this long to act on the terminal's Ctrl-C themselves.
    own_interrupt: float = 0.5
    # The processes that a spawned rank has left behind get this long to end.
    stray_exit: float = 1.0

    # --- The drill.

    # It looks at its command this often, and reports the progress this often.
    drill_look: float = 0.1
    drill_progress: float = 10.0
    # A job gets this long to end after the fault, and twice its longest time between two steps.
    drill_grace: float = 60.0
    # A later run may take no step for this long, and twice the time of the untouched run.
    drill_silence: float = 300.0


timing = Timing()
