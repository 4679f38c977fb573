"""Each library, unmodified in stages, gives the numbers that it gives in a plain job."""

import importlib.util
import os
import re

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._libraries import lightning as for_lightning
from pglife._libraries.stage_ranks import StageRanks
from pglife._torch import caches
from tests.support import training, workloads
from tests.support.hosts import ADDRESSES, two_hosts
from tests.support.jobs import ROOT, Job, script
from tests.support.launchers import flux

pytestmark = [
    pytest.mark.extended,
    pytest.mark.libraries,
    pytest.mark.no_teardown,
    pytest.mark.xdist_group("libraries"),
]

NEEDS = {
    **dict.fromkeys(("sampler", "join", "no_sync", "comm_hook", "zero", "dtensor"), "torch"),
    **dict.fromkeys(("fsdp2", "checkpoint", "compiled", "compiled_dtensor", "profiler"), "torch"),
    "torchmetrics": "torchmetrics",
    "accelerate": "accelerate",
    "trainer": "transformers",
    "lightning": "lightning",
    "fabric": "lightning",
}
STAGES = [[0, 1, 2], [0, 1, 2], [1, 2], [2, 0]]


def require(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")


def plain(jobs, workload, size):
    return jobs.run(workloads.in_a_plain_job(workload), size, tidy=False)


@pytest.mark.parametrize("name", NEEDS)
def test_two_stages_then_two_subsets(jobs, name):
    require(NEEDS[name])
    workload = getattr(workloads, name)
    expected = {size: plain(jobs, workload, size) for size in (2, 3)}

    def program():
        return [pglife.stage(name, ranks=ranks)(workload)() for ranks in STAGES]

    results = jobs.run(program, 3, tidy=False)
    for index, ranks in enumerate(STAGES):
        training.assert_close([results[rank][index] for rank in ranks], expected[len(ranks)])


def test_compiled_code_is_kept_from_stage_to_stage_and_pglifes_is_not_compiled(jobs):
    def step(value):
        work = dist.all_reduce(doubled := value * 2, async_op=True)
        work.wait()
        return doubled + 1

    def program():
        compiled, graphs = torch.compile(step, backend="eager"), []
        for _ in range(2):
            with pglife.stage("train"):
                assert compiled(torch.ones(1)).item() == 5
                graphs.append(caches.compiled_graphs())
        seen = torch._dynamo.convert_frame.input_codes.seen
        return graphs, {code().co_name for code in seen if "/pglife/" in code().co_filename}

    job = jobs.start(program, tidy=False)
    for (first, second), ours in job.results:
        assert (0 < first == second, ours) == (True, set())
    assert "pglife" not in job.output


def test_a_checkpoint_saved_on_one_subset_loads_on_another(jobs):
    def program():
        import torch.distributed.checkpoint as dcp

        with pglife.stage("save", ranks=[1, 2]) as s:
            if s.member:
                dcp.save(workloads.sharded_model(3).state_dict(), checkpoint_id="checkpoint")
        with pglife.stage("load", ranks=[0, 1]) as s:
            if s.member:
                net = workloads.sharded_model(4)
                dcp.load(net.state_dict(), checkpoint_id="checkpoint")
                return workloads.whole_weights(net)

    assert jobs.run(program, 3, tidy=False) == [training.weights(training.model(3))] * 2 + [None]


def test_a_dtensor_works_in_a_nested_stage_and_never_on_a_later_group(jobs):
    def program():
        import torch
        from torch.distributed.tensor import Shard, distribute_tensor

        with pglife.stage("outer"):
            sharded = distribute_tensor(torch.arange(4.0), workloads.mesh(), [Shard(0)])
            with pglife.stage("inner"):
                whole = sharded.full_tensor().tolist()
        with pglife.stage("later", ranks=[1, 0]):
            try:
                later = sharded.full_tensor().tolist()
            except RuntimeError:
                later = None
        return whole, later

    for whole, later in jobs.run(program, tidy=False):
        assert whole == [0, 1, 2, 3]
        assert later in (whole, None)


def test_training_arguments_from_an_earlier_stage_follow_the_stage(jobs):
    require("transformers")

    def program():
        arguments = pglife.stage("all")(workloads.training_arguments)()
        return pglife.stage("subset", ranks=[2, 1])(workloads.trainer)(arguments)

    results = jobs.run(program, 3, tidy=False)
    training.assert_close(results[:0:-1], plain(jobs, workloads.trainer, 2))


def test_no_setting_or_rank_leaks_out_of_a_stage(jobs):
    require("accelerate")
    require("lightning")

    def program():
        from accelerate import Accelerator
        from lightning.fabric.utilities import rank_zero_only

        with pglife.stage("first", ranks=[1, 0]):
            first, inside = Accelerator(cpu=True, mixed_precision="bf16"), rank_zero_only.rank
        outside = rank_zero_only.rank, first.process_index
        with pglife.stage("second"):
            return inside, outside, Accelerator(cpu=True).mixed_precision

    assert jobs.run(program, tidy=False) == [(1, (0, 0), "no"), (0, (1, 1), "no")]


def test_the_first_member_on_a_host_is_its_local_main_process_and_keeps_its_device(jobs):
    require("accelerate")
    require("transformers")

    def roles():
        from accelerate import Accelerator
        from transformers import modeling_utils

        arguments, accelerator = workloads.training_arguments(), Accelerator(cpu=True)
        answers = {
            accelerator.is_local_main_process,
            accelerator.on_local_main_process(lambda: True)() or False,
            accelerator.on_local_process(lambda: True, local_process_index=0)() or False,
            arguments.should_log,
            modeling_utils.is_local_dist_rank_0(),
        }
        # Accelerate takes this number for the index of the device.
        assert accelerator.local_process_index == int(os.environ["LOCAL_RANK"])
        (answer,) = answers
        return answer

    def program():
        back_in_order = pglife.stage("inner", ranks=[2, 1, 0])(roles)
        return [
            pglife.stage("subset", ranks=[1, 2])(roles)(),
            pglife.stage("outer", ranks=[2, 1, 0])(lambda: (roles(), back_in_order()))(),
            pglife.stage("all")(roles)(),
        ]

    assert jobs.run(program, 3, tidy=False) == [
        [None, (False, True), True],
        [True, (False, False), False],
        [False, (True, False), False],
    ]


def test_lightning_prepares_data_on_the_first_member_of_each_host(jobs):
    require("lightning")

    def prepare(devices, nodes):
        import lightning

        class Module(lightning.LightningModule):
            has_prepared = False

            def prepare_data(self):
                self.has_prepared = True

            def predict_step(self, batch):
                return batch

        options = {"accelerator": "cpu", "strategy": "ddp", "barebones": True}
        trainer = lightning.Trainer(devices=devices, num_nodes=nodes, **options)
        trainer.predict(module := Module(), [0])
        return trainer.global_rank, module.has_prepared

    def program():
        subset = pglife.stage("subset", ranks=[1, 3])(prepare)(1, 2)
        return subset, pglife.stage("all")(prepare)(2, 2)

    with two_hosts() as hosts:
        variables = {"MASTER_ADDR": ADDRESSES[0], "GLOO_SOCKET_IFNAME": "wire"}
        results = Job(
            jobs.rank(
                program, {**flux(n, 4, 2), **variables}, namespace=hosts.names[n // 2], tidy=False
            )
            for n in range(4)
        ).results
    assert [subset for subset, _ in results] == [None, (0, True), None, (1, True)]
    assert [whole for _, whole in results] == [(0, True), (1, False), (2, True), (3, False)]


def test_lightning_keeps_a_members_own_gpu_in_a_subset(jobs):
    require("lightning")

    def program():
        from lightning.fabric import strategies as fabrics
        from lightning.pytorch import strategies as trainers

        gpus = [torch.device("cuda", index) for index in range(3)]  # To name one needs no GPU.
        both = [each.DDPStrategy(parallel_devices=gpus[:2]) for each in (fabrics, trainers)]
        with for_lightning.in_stage(StageRanks(rank=0, size=2, device=gpus[2], renumbered=True)):
            inside = [each.root_device.index for each in both]
        return inside, [each.root_device.index for each in both]

    assert jobs.rank(program, tidy=False).result == ([2, 2], [0, 0])


def test_lightning_is_told_when_its_devices_do_not_fit_a_subset(jobs):
    require("lightning")

    @pglife.stage("subset", ranks=[1])
    def program():
        import lightning

        lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2).launch()

    for error in jobs.run(lambda: training.caught(program), tidy=False):
        assert "devices=2 and num_nodes=1, but this stage has 1 ranks" in str(error)


def test_finetune_on_a_tiny_model(jobs):
    require("transformers")

    def program():
        pglife.stage("build", ranks=[0])(workloads.save_tiny_model)()
        script(ROOT / "examples/finetune.py", "--model=tiny")()

    job = jobs.start(program, tidy=False)
    assert job.results == [None] * 2
    losses = {name: float(loss) for name, loss in re.findall(r"loss, (.*): ([\d.]+)", job.output)}
    assert losses["teacher after"] < losses["teacher before"]
    assert losses["student after"] < losses["teacher before"]
