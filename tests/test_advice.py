"""Each rule gives its remedy for its own mistake, and stays silent on the evidence of every other.

The evidence was recorded from real processes, by `tests/stored/write_mistakes.py`.
"""

import re

import attrs
import pytest

from pglife._diagnostics import advice, failure, places, report
from pglife._diagnostics.clues import Clues, Shard, Unused
from pglife._diagnostics.rules import calls, deaths, errors, libraries, loops
from pglife._diagnostics.rules.evidence import Death, Raised, Stuck
from pglife._protect.init_placement import place
from pglife._rendezvous.placement import Ancestry
from tests.support import recordings
from tests.support.mistakes import MISTAKES

RULES = {Stuck: advice.FOR_DEADLOCKS, Death: advice.FOR_DEATHS, Raised: advice.FOR_ERRORS}
REMEDY = {Stuck: advice.for_deadlock, Death: advice.for_abort, Raised: advice.for_error}
BRANCH = "in the same order. Look for a branch that only some ranks take.$"

# This has each mistake's rule, or None if no rule may speak, and a pattern for its remedy.
EXPECTED = {
    "collective_in_a_branch": (None, r"Rank 0 made this one under `if dist.get_rank\(\) == 0` at"),
    "different_calls": (None, BRANCH),
    "different_roots": (calls.different_arguments, "the same rank as `src`"),
    "different_tags": (calls.different_tags, "Rank 0 sends with tag 1"),
    "missing_send": (calls.missing_transfer, "^Rank 1 left .* matching send is missing"),
    "both_receive": (calls.crossed_transfers, "Reorder them"),
    "two_threads": (calls.two_threads, "^Two threads of rank 1"),
    "lone_full_tensor": (calls.hidden_collective, "^Rank 0 called full_tensor"),
    "lone_transfer": (calls.weight_transfer, "^Rank 0 did not call transfer"),
    "lone_any": (calls.lone_any, "^Rank 1 called any"),
    "uneven_batches": (loops.uneven_training, "^Rank 1 left the loop first.*model.join.*lockstep"),
    "uneven_batches_with_buffers": (loops.uneven_training, "^Rank 1 left the loop first"),
    "uneven_batches_averaged_by_hand": (loops.uneven_training, "batches, iterate with"),
    "uneven_inference": (loops.uneven_inference, "^Rank 1 left the loop first.*once after it"),
    "uneven_sharded_inference": (loops.uneven_inference, "dummy batches"),
    "lone_evaluation_without_eval": (loops.lone_forward, "^Rank 0 called a DDP.*model.module"),
    "lone_evaluation_without_a_branch": (loops.lone_forward, "^Rank 0 called a DDP"),
    "lone_sharded_forward": (loops.lone_forward, "^Rank 0 called an FSDP model alone"),
    "skipped_backward": (loops.skipped_pass, "^Rank 1 skipped this step's backward"),
    "lone_save_in_a_loop": (None, BRANCH),
    "extra_backward": (loops.extra_pass, "^Rank 0 began a backward"),
    "break_in_a_step": (loops.break_in_a_step, "^Rank 1 left the loop in the middle"),
    "barrier_under_join": (loops.unknown_to_join, "^Rank 1 ran out of batches"),
    "unused_head_on_one_rank": (calls.known_to_a_rank, "no gradient.*head.weight, head.bias"),
    "unused_head": (errors.no_gradient, "head.weight, head.bias.*find_unused_parameters=True"),
    "reentrant_checkpoint": (errors.marked_twice, r"of head.\w+ twice.*use_reentrant=False, or"),
    "error_in_a_backward": (None, "^$"),
    "idle_expert": (deaths.unused_parameters, "^experts.1.weight, experts.1.bias .* on rank 1,"),
    "idle_expert_sharded_alone": (libraries.unused_modules, "^experts.1 ran .* not on rank 1"),
    "longer_batch_in_a_pipeline": (deaths.longer_send, r"\[2, 9, 8\], after .*\[2, 6, 8\].*Pad"),
    "shorter_batch_in_a_pipeline": (errors.another_length, r"\[2, 4, 8\], after .*\[2, 6, 8\]"),
    "longer_send": (deaths.longer_send, r"^Rank 0 sent it float32\[5\].*The receiver's"),
    "shorter_batch_in_a_gather": (None, "compare the sizes.*PGLIFE_STRICT"),
    "early_destroy": (errors.destroyed_group, r"mistakes.py:\d+  dist.destroy_process_group\(\)"),
    "early_destroy_in_a_stage": (errors.destroyed_group, "^The default group was destroyed at"),
    "destroyed_subgroup": (errors.destroyed_group, r"destroy_process_group\(group\)"),
    "group_per_epoch": (errors.leaked_groups, r"^\d+ groups .*new_group\(\)\) were never"),
    "trainer_stops_on_one_rank": (libraries.lone_stop, "^Rank 1 left the trainer's loop.*agree"),
    "trainer_saves_on_one_rank": (None, BRANCH),
    "key_logged_on_one_rank": (deaths.lone_logged_key, r"^Only rank 1 logged 'dogs'.*module.log\("),
    "uneven_batches_in_lightning": (loops.left_a_librarys_loop, "^Rank 1 left the loop in light"),
}


def speaking(case):
    return [rule for rule in RULES[type(case)] if rule(case)]


@pytest.mark.parametrize("name", MISTAKES)
def test_only_its_own_rule_speaks_of_a_mistake(name):
    case = recordings.read(name)
    rule, pattern = EXPECTED[name]
    assert speaking(case) == ([rule] if rule else [])
    assert re.search(pattern, REMEDY[type(case)](case))


def stuck_with(clues):
    """A deadlock with these clues, as a GPU has it where gloo would abort a process."""
    case = recordings.read("different_calls")
    snapshots = {r: attrs.evolve(each, clues=clues[r]) for r, each in case.snapshots.items()}
    return attrs.evolve(case, snapshots=snapshots)


def test_the_rules_that_a_death_shares_with_a_deadlock():
    experts, keys = (recordings.read(n).clues for n in ("idle_expert", "key_logged_on_one_rank"))
    threads = Death(2, None, recordings.read("two_threads").snapshots)
    shared = [libraries.unused_parameters, libraries.lone_logged_key, deaths.two_threads]
    found = [speaking(each) for each in (stuck_with(experts), stuck_with(keys), threads)]
    assert found == [[rule] for rule in shared]
    tested = {rule for rule, _ in EXPECTED.values()}.union(shared)
    assert [rule for rules in RULES.values() for rule in rules if rule not in tested] == []


def shards(root, expert, *changes, peers="0-1"):
    changes = (Unused(1, ()), *changes)
    modules = Shard("expert", peers, 0, expert, changes[:1]), Shard("", peers, 0, root, changes)
    return Clues(shards=modules)


@pytest.mark.parametrize(
    ("first", "second", "rule"),
    [
        (shards(9, 9), shards(4, 4), None),  # One has queued more steps.
        (shards(4, 5), shards(4, 4), None),  # One is in the middle of a backward.
        (shards(9, 9, Unused(7, ["bias"])), shards(6, 6), None),  # The other has yet to come there.
        (shards(9, 9, Unused(7, ["bias"])), shards(8, 8, Unused(7, ["bias"])), None),
        (shards(9, 2), shards(8, 1), None),  # Both have left the expert out alike.
        # These are two stages of a pipeline, whose modules only have the same names.
        (shards(9, 9, Unused(3, ["bias"]), peers="0,2"), shards(9, 2, peers="1,3"), None),
        (shards(9, 9), shards(9, 8), libraries.unused_modules),
        (shards(9, 9), shards(7, 6), libraries.unused_modules),
        (
            shards(9, 9, Unused(3, ["bias"]), Unused(4, [])),
            shards(8, 8),
            libraries.unused_parameters,
        ),
    ],
)
def test_sharded_ranks_are_compared_only_at_steps_that_both_have_taken(first, second, rule):
    assert speaking(stuck_with([first, second])) == ([rule] if rule else [])


def test_a_flag_that_is_set_is_not_advised():
    case = recordings.read("unused_head")
    replicas = [attrs.evolve(each, finds_unused=True) for each in case.replicas]
    remedy = advice.for_error(attrs.evolve(case, replicas=replicas))
    assert ("head.weight" in remedy, "find_unused" in remedy) == (True, False)


# What a report shows of libraries


def report_of(name):
    case = recordings.read(name)
    return re.sub(r"  +|:\d+", " ", report.deadlock(case.proof, case.snapshots, case.policy).report)


def test_ranks_at_one_line_are_shown_inside_their_library():
    _, first, second, title, *rows, _ = report_of("trainer_stops_on_one_rank").split("\n")
    assert first.endswith("trainer.train() (in transformers: Trainer.training_step)")
    assert "trainer.train() (in transformers: " in second
    assert title == "Their stacks first differ here:"
    assert [("training_step(" in row, "_maybe_log_save" in row) for row in rows] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize("name", ["uneven_batches", "missing_send", "both_receive"])
def test_stacks_are_not_shown_where_the_users_lines_say_enough(name):
    assert len(report_of(name).split("\n")) == 4


def test_a_lone_evaluation_is_blamed_on_the_rank_that_evaluates():
    case = recordings.read("lone_evaluation_without_eval")
    assert report.deadlock(case.proof, case.snapshots, case.policy).ranks == (0,)


def test_an_abort_shows_the_send_that_came_before_the_wait():
    case = recordings.read("longer_send")
    text = report.lost("train", [1], "rank 1", "it ended", 0, 6, case.others).report
    assert "rank 0  barrier(), after send(float32[5], to rank 1)  mistakes.py" in text
    assert "STRICT" not in deaths.in_general(case)


# The first line of a rank's exception


def headline(error):
    return failure.raised(error, "train", 1, "host").headline.partition(" raised ")[2]


def test_a_loaders_worker_is_shown_at_the_data_sets_own_line():
    error = RuntimeError(
        "Caught JSONDecodeError in DataLoader worker process 0.\n"
        "Original Traceback (most recent call last):\n"
        f'  File "{places.PGLIFE}fetch.py", line 5, in fetch\n    data[index]\n'
        '  File "/home/data.py", line 9, in __getitem__\n    return json.loads(row)\n'
        "           ^^^^^^^^^^^^^^^\n"
        f'  File "{re.__file__}", line 3, in loads\n    raise\n'
        "json.decoder.JSONDecodeError: Expecting a name: line 1\n"
    )
    assert headline(error) == (
        "JSONDecodeError: Expecting a name: line 1 "
        "(in DataLoader worker process 0, at data.py:9  return json.loads(row))"
    )


def test_a_long_message_is_cut_between_sentences_and_lines():
    assert headline(ValueError("\n  No good.\nMore")) == "ValueError: No good."
    assert headline(ValueError(f"No good. {'x' * 400}. Try this.")) == "ValueError: No good. [...]"


# Ranks that do not come

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"}
SRUN = {**SBATCH, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
TORCHRUN = {**SBATCH, "TORCHELASTIC_RUN_ID": "none", "RANK": "0", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "parent", "is_advised"),
    [
        (SBATCH, None, True),
        ({**SBATCH, "RANK": "0", "WORLD_SIZE": "2"}, None, True),
        ({**SBATCH, "SLURM_NTASKS": "1"}, None, False),  # Lightning starts the second rank itself.
        (SBATCH, 1, False),  # So does mp.spawn.
        (SRUN, None, False),
        (TORCHRUN, None, False),
        ({}, None, False),
    ],
)
def test_srun_is_advised_only_where_nothing_starts_the_tasks(variables, parent, is_advised):
    found = place(variables, Ancestry(parent=parent), 0, 2, is_agents=False)
    assert ("`srun`" in found.no_launcher) == is_advised
