"""The table of patches. Nothing can be patched that it does not list.

A target is "module:path". ``docs/reference/patches.md`` shows this table to users, and a test
compares the two. This module imports no torch.
"""

import enum
from typing import NamedTuple

DIST = "torch.distributed"
C10D = f"{DIST}.distributed_c10d"
NATIVE = "torch._C._distributed_c10d"
DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
DATA = "torch.utils.data"
DCP = f"{DIST}.checkpoint"
LAUNCHES = f"{DIST}:ProcessGroup.<collectives>"
GRAPH = "torch.cuda:CUDAGraph"
LIGHTNING = "lightning.fabric.plugins.environments:ClusterEnvironment"
STRATEGY_DEVICE = "lightning.fabric.strategies:ParallelStrategy.root_device"
FSDP = f"{DIST}.fsdp"
FSDP_GROUPS = f"{FSDP}._fully_shard._fsdp_param_group"
LIGHTNING_RESULTS = "trainer.connectors.logger_connector.result"
LOGGED_KEY = f"lightning.pytorch.{LIGHTNING_RESULTS}:_ResultMetric.__init__"
EXISTENCE_TESTS = (
    *(f"os.path:{name}" for name in ("exists", "isfile", "isdir")),
    *(f"pathlib:Path.{name}" for name in ("exists", "is_file", "is_dir")),
)


class When(enum.Enum):
    """When a patch is installed. Unless this says otherwise, it goes when the world closes."""

    WORLD = "As a world opens"
    STAGES = "As a world opens, but not under protection"
    PROTECT = "From `protect()` to the exit"
    PROTECTED_INIT = "From a protected script's first init to the exit"
    UNHOOKED = "Before torch 2.14, for an adopted group, or with `strict`"
    DEVICE = "With the first group on an accelerator"
    CAPTURE = "With the first capture of a graph"
    FUTURE = "With the first `Work.get_future()`"
    WRAPPER = "With the first DDP wrapper"
    LOADER = "With the first loader that is iterated"
    SAMPLER = "With the first `DistributedSampler`, but not under protection"
    CHECKPOINTS = "Once `torch.distributed.checkpoint` is imported"
    FSDP = "Once `torch.distributed.fsdp` is imported"
    LIBRARY = "As a world opens, if the library is imported"
    WORKERS = "With the first loader, or once checkpoints are imported"
    WORKER = "For as long as a worker lives that survives SIGTERM"
    IN_WORKER = "Inside such a worker"
    WORKERS_START = "While such a worker starts"
    RESUME = "In a stage with `resume`"
    SUBSET = "In a stage whose ranks are not the job's, if the library is imported"


class Patch(NamedTuple):
    """One row of the table: when its targets are replaced, and why."""

    when: When
    targets: tuple[str, ...]
    why: str


TABLE = (
    Patch(
        When.WORLD,
        (f"{DIST}:Work.wait", f"{DIST}:Work.get_future", "torch:Future.wait"),
        "To see what a thread waits for. torch has no hook for a wait.",
    ),
    Patch(
        When.WORLD,
        tuple(
            f"{DIST}:ProcessGroup.{name}"
            for name in (
                "send",
                "recv",
                "recv_anysource",
                "monitored_barrier",
                "_start_coalescing",
                "_end_coalescing",
            )
        ),
        "To follow the calls of which a group's hooks are told too little, or nothing.",
    ),
    Patch(
        When.WORLD,
        (
            f"{C10D}:_new_process_group_helper",
            f"{C10D}:_register_process_group",
            f"{C10D}:_process_group_name",
            f"{DIST}:ProcessGroup.split_group",
            f"{NATIVE}:Backend.shrink",
            f"{NATIVE}:_ProcessGroupWrapper.__init__",
        ),
        "To learn of each new group, and to connect it in a way that a failure can end.",
    ),
    Patch(
        When.WORLD,
        (f"{DIST}:ProcessGroup.abort", f"{DIST}:ProcessGroup.shutdown"),
        "To keep your abort or shutdown from running beside pglife's, which would crash NCCL.",
    ),
    Patch(
        When.WORLD,
        (f"{DDP}.__setstate__",),
        "To learn of a DDP wrapper that is copied or unpickled.",
    ),
    Patch(
        When.WORLD,
        (f"{DATA}.dataloader:_BaseDataLoaderIter.__init__",),
        "To learn that the job uses a loader.",
    ),
    Patch(
        When.WORLD,
        ("_signal:signal", "_signal:getsignal"),
        "To tell what your signal handler raises from a fault of the code that it interrupts. You "
        "still set and get your own handlers. Also during `pglife.spawn`.",
    ),
    Patch(
        When.WORLD,
        ("faulthandler:is_enabled",),
        "pglife enables faulthandler if nobody has, to learn the line of a crash. A script that "
        "asks is told that it is off, and so still enables it for itself.",
    ),
    Patch(
        When.STAGES,
        ("sys:excepthook",),
        "To print one report for the job, and tell torchrun its root cause. Your hook still runs.",
    ),
    Patch(
        When.STAGES,
        (f"{C10D}:init_process_group", f"{C10D}:destroy_process_group"),
        "To let code that was written for a whole job run inside a stage.",
    ),
    Patch(
        When.STAGES,
        (f"{C10D}:_maybe_attach_flight_recorder", f"{C10D}:_destroy_all_other_groups"),
        "To keep the recorder's ranks, and an outer stage's groups, as the default group changes.",
    ),
    Patch(
        When.STAGES,
        (f"{DATA}:DistributedSampler.__init__",),
        "To learn whether a sampler took its numbers from the default group.",
    ),
    Patch(
        When.PROTECT,
        (f"{C10D}:init_process_group", f"{C10D}:destroy_process_group"),
        "To open and end the stage.",
    ),
    Patch(
        When.PROTECTED_INIT,
        ("sys:excepthook", "sys:exit"),
        "To learn how the rank ends, which Python does not tell an exit handler.",
    ),
    Patch(
        When.PROTECT,
        ("os:_exit", "os:execv", "os:execve"),
        "To tell the other ranks that this one has finished. They would take it for dead. Also in "
        "a module that has imported them by name, and calls the init.",
    ),
    Patch(When.UNHOOKED, (LAUNCHES,), "To see each collective, where no hook tells of it."),
    Patch(
        When.DEVICE,
        (f"{DIST}:ProcessGroup.barrier",),
        "To run a group's first barrier on the rank's device, which torch would guess.",
    ),
    Patch(
        When.DEVICE,
        ("torch.serialization:save",),
        "To keep a good file from being emptied for a tensor that is stuck or holds garbage. It "
        "stays for as long as such a tensor does.",
    ),
    Patch(
        When.DEVICE,
        (f"{GRAPH}.capture_begin",),
        "To keep pglife's queries of the device out of a capture, which they would spoil.",
    ),
    Patch(
        When.CAPTURE,
        (f"{GRAPH}.capture_end", f"{GRAPH}.replay"),
        "To follow the collectives of a replay, which no hook sees.",
    ),
    Patch(
        When.FUTURE,
        ("torch:Future.then", "torch._C:_collect_all"),
        "To trace a future back to its collective.",
    ),
    Patch(
        When.WRAPPER,
        (f"{DDP}.__del__",),
        "To name the parameters that got no gradient, before the wrapper that knows them is gone.",
    ),
    Patch(
        When.FSDP,
        (f"{FSDP_GROUPS}:foreach_reduce",),
        "To name the parameters that only some ranks used. gloo ends such a rank before it can be "
        "asked.",
    ),
    Patch(
        When.LIBRARY,
        (LOGGED_KEY,),
        "To name a key that only some of Lightning's ranks log. It runs once for each key.",
    ),
    Patch(
        When.LOADER,
        (f"{DATA}:DataLoader.__iter__",),
        "To restart persistent workers that have another stage's ranks. Not under protection.",
    ),
    Patch(
        When.WORKERS,
        ("multiprocessing.process:BaseProcess.start",),
        "To give a worker the stage's ranks, and have it survive a signal that its rank survives. "
        "Also for the helper process of `async_save`. Other processes start as they are.",
    ),
    Patch(
        When.SAMPLER,
        (f"{DATA}:DistributedSampler.__iter__",),
        "To refuse a sampler that was built for another stage's ranks.",
    ),
    Patch(
        When.CHECKPOINTS,
        (
            f"{DCP}._async_thread_executor:_ThreadBasedAsyncCheckpointExecutor.execute_save",
            f"{DCP}._async_process_executor:_ProcessBasedAsyncCheckpointExecutor.execute_save",
            f"{DCP}.filesystem:_write_files_from_queue",
        ),
        "To let an `async_save` finish before its group ends, even after a failure.",
    ),
    Patch(
        When.CHECKPOINTS,
        (
            f"{DCP}.state_dict_saver:_get_default_group",
            f"{DCP}._async_process_executor:get_free_port",
        ),
        "To give an `async_save` a group and a port of its own. Not under protection.",
    ),
    Patch(
        When.CHECKPOINTS,
        (f"{DCP}.state_dict_saver:_save_state_dict",),
        "To refuse a checkpoint that would lack some ranks' shards. Not under protection.",
    ),
    Patch(
        When.CHECKPOINTS,
        (
            f"{DCP}.utils:_wrap_exception",
            f"{DCP}._async_process_executor:_AsyncCheckpointProcess.__init__",
        ),
        "To let a save's error be pickled, on releases of torch and Python where it cannot be.",
    ),
    Patch(
        When.WORKER,
        ("os:kill",),
        "To let a rank still end its own worker. Python tells a handler nothing of the sender.",
    ),
    Patch(
        When.WORKERS_START,
        ("multiprocessing.forkserver:connect_to_new_process",),
        "To start it from a second fork server, if the first would die of the signal and take its "
        "workers along.",
    ),
    Patch(
        When.IN_WORKER,
        (f"{DATA}._utils.signal_handling:_set_worker_signal_handlers",),
        "To keep torch from putting its handler of SIGTERM back.",
    ),
    Patch(
        When.RESUME,
        ("torch.serialization:save",),
        "To learn which files the stage writes. torch opens a path in C++, with no audit event.",
    ),
    Patch(
        When.RESUME,
        EXISTENCE_TESTS,
        "To learn which files your code looks for. `stat` has no audit event.",
    ),
    Patch(
        When.SUBSET,
        tuple(
            f"{LIGHTNING}.{name}"
            for name in (
                "global_rank",
                "world_size",
                "local_rank",
                "node_rank",
                "validate_settings",
            )
        ),
        "To give Lightning the stage's ranks. It reads the launcher's, and never the group's. Also "
        "in any stage on several hosts, under a launcher that Lightning does not know.",
    ),
    Patch(
        When.SUBSET,
        (STRATEGY_DEVICE,),
        "To keep the rank's device, which Lightning would pick by the stage's local rank.",
    ),
    Patch(
        When.SUBSET,
        (
            "accelerate.state:PartialState.is_local_main_process",
            "accelerate.state:PartialState.on_local_process",
            "transformers.training_args:TrainingArguments.local_process_index",
            "transformers.modeling_utils:is_local_dist_rank_0",
        ),
        "To have the first member on each host do the host's work. These libraries take one "
        "number for both that role and the device.",
    ),
)
TARGETS = frozenset(target for patch in TABLE for target in patch.targets)
