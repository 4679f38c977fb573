"""How often pglife looks, and how long it waits, wherever no option says so.

The code reads ``timing`` at the time of use, so that a test can quicken a process. A shorter pace
only makes pglife look sooner. A shorter patience makes it give up on a peer that is merely busy.

The defaults of options, such as ``grace``, are beside those options. ``BRIEFLY`` is in
``_core/job.py``, since its type carries a meaning as well as its value.
"""

import attrs


@attrs.define
class Timing:
    """Every field is in seconds."""

    # --- Pace: how often pglife looks at something, and how long it lets something last first.

    # Between the watcher's looks at the user's thread.
    watcher_tick: float = 0.2
    # How long a rank stands still before it probes for a deadlock. The gaps then grow.
    first_probe: float = 0.3
    # The gap between two probes grows up to this.
    longest_probe_gap: float = 10.0
    # Added to that gap for each rank, so that probes never keep the store busy.
    probe_gap_per_rank: float = 0.002
    # Between the two rounds of a proof, which must find the ranks in the same waits.
    between_probe_rounds: float = 0.2
    # How long a wait must last before its rank counts as blocked.
    blocked_after: float = 0.05
    # The same for another thread, which may be saving through an outer group.
    other_thread_blocked_after: float = 1.0
    # A healthy rank often waits this long for its device.
    device_step: float = 1.0
    # After a failure, how long a thread must stand in a call of torch to count as blocked in it.
    device_blocked_after: float = 0.3
    # The longest that the liveness thread sleeps.
    liveness_tick: float = 1.0
    # Between a rank's looks at whether all are ready to obey a SIGTERM that nothing has taken up.
    overdue_look: float = 0.25
    # How old an operation on a device must be before it counts as held up in the queue.
    queued_after: float = 0.1
    # How long a thread's CPU time is watched, to tell whether it computes.
    cpu_sample: float = 0.03
    # Between a waiting rank's looks at the loops that it has open.
    loop_check: float = 0.1
    # After this, a rank in a tree tells those that it waits for, and looks at its loops.
    tree_nudge: float = 0.1
    # The longest that the main thread blocks at a time. The kernel may give a signal to another
    # thread, and so not wake the main one.
    signal_tick: float = 0.1
    # The longest pause between two looks at something that sends no notice.
    poll: float = 0.05
    # The pause between two tries to meet grows up to this.
    longest_meeting_retry: float = 0.25
    # Between rank 0's looks for a rival at its address, while it waits for the others.
    rival_search_gap: float = 0.5
    # The mean gap between samples of a rank's time in a young stage, which has few so far.
    early_sample: float = 0.1
    # The same in an older stage.
    later_sample: float = 0.25
    # The same while a timeline is recorded.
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
    # Between two drawings of a map's progress on a terminal.
    progress_drawn: float = 0.5
    # Between two lines of a map's progress in a log.
    progress_logged: float = 10.0
    # Between two screens of `pglife status --watch`.
    status_refresh: float = 1.0

    # --- Patience with other ranks, which may be busy.

    # How long a report waits to hear where each rank is. With torch loaded, one garbage collection
    # can hold a rank's watcher for half of that.
    report_answers: float = 0.8
    # The same for a probe that asks which ranks are blocked.
    probe_answers: float = 0.3
    # The same for each round of the proof of a deadlock, which reads flight recorders.
    proof_answers: float = 3.0
    # The same after a death, when the others say what they had posted.
    death_answers: float = 0.3
    # The same in a look for a slow rank. After this, a rank counts as silent.
    slow_rank_answers: float = 2.0
    # The same for `pglife status`, which has the ranks read flight recorders that may be full.
    status_answers: float = 1.2
    # Added to each of those for each rank that is asked.
    answers_per_rank: float = 0.002
    # For a page's answers to be folded. It leaves half of the shortest survey to read each rank.
    folding: float = 0.15
    # For a rank to free a device that is stuck, beyond the time that its own work gets.
    device_release: float = 5.0
    # Between a rank's looks for members that have gone, while it waits for them to be shielded.
    shield_look: float = 0.5
    # How long the other members get to shield themselves from an abort, once the store is gone.
    shield_without_store: float = 2.0
    # For any other cause of a broken connection to come to light.
    real_cause: float = 0.3
    # How long an abort waits for peers that are still connecting.
    connecting_peers: float = 10.0
    # The same for a connecting peer that has probably gone.
    lost_connecting_peer: float = 0.5
    # Further time for a rank that has already made the stage time out.
    latecomer: float = 0.2
    # How long a report of strict mode waits for the calls of later ranks.
    strict_gathering: float = 1.5
    # For ranks that are blocked on this one to find that it has left.
    proof_of_leaving: float = 1.5
    # How long a rank lets the one that has failed exit first.
    culprit_exit: float = 5.0
    # How long one try to meet gives the other end.
    meeting_answer: float = 2.0
    # How long rank 0 listens on loopback only, where nothing but its address suggests one host.
    loopback_only: float = 5.0
    # How long rank 0 keeps a failed meeting's store up, for the others to read why it failed.
    failed_meeting: float = 1.5
    # How long a protected script waits for a port that a stranger holds.
    port_release: float = 2.0
    # For the last job's ranks to exit and free a folder, or for another host to see a file.
    folder_lock: float = 3.0
    # The least time between two saves of a loop that was given no `save_every`.
    save_every: float = 60.0
    # Between two lines on how far a replay has come.
    replay_report: float = 5.0

    # --- Patience with the store.

    # To connect and send a request. By then the kernel has given up on a host.
    store_connect: float = 30.0
    # For torch's own client to connect.
    torch_store_connect: float = 10.0
    # For the store to confirm that a wait has ended.
    store_cancel: float = 0.25
    # For each request in the trial of whether pglife's client can speak to torch's store.
    store_trial: float = 2.0
    # For the store to answer `pglife status`.
    status_store: float = 0.5

    # --- Patience with torch and its backends.

    # For work that may be about to finish.
    work_finishing: float = 0.1
    # Within this, a device's backend reports work that has finished.
    device_reporting: float = 1.5
    # For the work that a rank has queued to finish, before it tells the others of its exception.
    queued_before_failure: float = 3.0
    # For queued work to finish, or be reported, before it is aborted. NCCL2 reports once a second.
    device_settling: float = 1.2
    # For the tensors to be read from a device whose queue is stuck, unless `grace` allows more.
    device_sample: float = 2.0
    # For a shutdown or an abort of a group that has nothing to wait for.
    quick_shutdown: float = 1.0
    # For a group that the user destroys in a stage. Its shutdown then goes on in the background.
    users_shutdown: float = 5.0
    # For a protected script's group to shut down as the process exits.
    shutdown_at_exit: float = 5.0
    # A group's destructor that takes longer has a stranded operation, and is left to it.
    group_destructor: float = 1.0
    # For the trial of what gloo can do on this release of torch.
    backend_trial: float = 5.0
    # A protected script may count on a side group's timeout that is shorter than this.
    deliberate_timeout: float = 60.0

    # --- Patience with other threads and processes.

    # After this, a call on another thread may be waiting for a lock that this thread holds.
    held_lock: float = 1.0
    # For a DataLoader's worker to say where it is.
    loader_answer: float = 0.3
    # For the process of an `async_save` to die.
    saver_exit: float = 10.0
    # A signal may reach the launcher this much earlier than it reaches the rank.
    straggling_signal: float = 0.2
    # For spawned ranks to act on the terminal's Ctrl-C themselves.
    own_interrupt: float = 0.5
    # For the processes that a spawned rank has left behind to end.
    stray_exit: float = 1.0


timing = Timing()
