"""Ordinary uses of each library. None knows of pglife, and each returns numbers."""

import atexit
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.support import training


def dataset():
    return TensorDataset(*map(torch.cat, zip(*training.batches(), strict=True)))


def train(net, **options):
    return training.train(net, dist.get_rank(), dist.get_world_size(), **options)


def sampler():
    return list(DistributedSampler(range(12), seed=1))


def join():
    net = DistributedDataParallel(training.model())
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with net.join():
        for inputs, _ in training.batches()[: 1 + dist.get_rank()]:
            net(inputs).mean().backward()
            optimizer.step()
    return training.weights(net)


def no_sync():
    net = DistributedDataParallel(training.model())
    inputs = training.batches()[dist.get_rank()][0]
    with net.no_sync():
        net(inputs).mean().backward()
    net(inputs * 2).mean().backward()
    return net.module[0].weight.grad.flatten().tolist()


def comm_hook():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    net = DistributedDataParallel(training.model())
    net.register_comm_hook(None, default_hooks.allreduce_hook)
    return train(net)


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    net = DistributedDataParallel(training.model())
    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    return train(net, optimizer=optimizer)


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor

    sharded = distribute_tensor(torch.arange(24.0).view(6, 4), mesh(), [Shard(0)])
    return [(sharded * 2).sum().full_tensor().item(), *(sharded + 1).to_local().flatten().tolist()]


def sharded_model(seed=0):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(training.model(seed), mesh=mesh())


def whole_weights(net):
    return torch.cat([each.full_tensor().flatten() for each in net.parameters()]).tolist()


def fsdp2():
    net = sharded_model()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for inputs, _ in training.batches():
        net(inputs[dist.get_rank() :: dist.get_world_size()]).mean().backward()
        optimizer.step()
    return whole_weights(net)


def checkpoint():
    import torch.distributed.checkpoint as dcp

    dcp.save(sharded_model(3).state_dict(), checkpoint_id="checkpoint")
    net = sharded_model(4)
    dcp.load(net.state_dict(), checkpoint_id="checkpoint")
    return whole_weights(net)


def _share_of(values):
    values = values * (dist.get_rank() + 1) / dist.get_world_size()
    dist.all_reduce(values)
    return values + dist.get_rank()


def compiled():
    net = torch.compile(DistributedDataParallel(training.model()), backend="aot_eager")
    share = torch.compile(_share_of, backend="aot_eager", fullgraph=True)
    return train(net) + share(torch.ones(2)).tolist()


def _doubled_sum(tensor):
    return (tensor * 2).full_tensor().sum()


def compiled_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    sharded = distribute_tensor(torch.arange(6.0), mesh, [Shard(0)])
    return [torch.compile(_doubled_sum, backend="aot_eager", fullgraph=True)(sharded).item()]


def profiler():
    with torch.profiler.profile() as profile:
        training.total()
    return [sum(each.name == "c10d::allreduce_" for each in profile.events())]


def torchmetrics():
    from torchmetrics import MeanMetric

    metric = MeanMetric()
    metric.update(torch.arange(3.0 + dist.get_rank()))
    return [metric.compute().item()]


def accelerate():
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True), training.model()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(dataset(), 4))
    for inputs, targets in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.mse_loss(net(inputs), targets))
        optimizer.step()
    numbers = [accelerator.process_index, accelerator.num_processes, *training.weights(net)]
    accelerator.end_training()  # destroys the default group
    return numbers


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = training.model()

    def forward(self, inputs, labels):
        return {"loss": nn.functional.mse_loss(self.net(inputs), labels)}


def training_arguments():
    from transformers import TrainingArguments

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return TrainingArguments("out", use_cpu=True, num_train_epochs=1, learning_rate=0.1, **quiet)


def trainer(arguments=None):
    from transformers import Trainer

    rows = [{"inputs": inputs, "labels": labels} for inputs, labels in dataset()]
    arguments, net = arguments or training_arguments(), Regression()
    Trainer(net, arguments, train_dataset=rows).train()
    return [arguments.process_index, arguments.world_size, *training.weights(net)]


def lightning(size=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = training.model()

        def training_step(self, batch):
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module, size = Module(), size or dist.get_world_size()
    runner = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=size, max_epochs=1, barebones=True
    )
    runner.fit(module, DataLoader(dataset(), 4))
    return [runner.global_rank, runner.world_size, *training.weights(module)]


def fabric():
    import lightning

    runner = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=dist.get_world_size())
    runner.launch()
    net = training.model()
    net, optimizer = runner.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    for inputs, targets in runner.setup_dataloaders(DataLoader(dataset(), 4)):
        optimizer.zero_grad()
        runner.backward(nn.functional.mse_loss(net(inputs), targets))
        optimizer.step()
    return [runner.global_rank, runner.world_size, *training.weights(net)]


def in_a_plain_job(workload):
    def program():
        os.environ.update(LOCAL_RANK=os.environ["RANK"], GLOO_SOCKET_IFNAME="lo")
        os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
        dist.init_process_group("gloo")
        kept = dist.group.WORLD  # a reducer that frees its group can deadlock
        numbers = workload()
        kept.barrier().wait()
        globals()["kept"] = kept
        atexit.register(os._exit, 0)  # plain torch's slow exit is not under test
        return numbers

    return program


def save_tiny_model():
    """Write a very small GPT-2 and its tokenizer to the folder ``tiny``."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    config = GPT2Config(
        vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained("tiny")
