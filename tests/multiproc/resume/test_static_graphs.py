"""A resumed DDP wrapper with a static graph sums in the same order as one that never stopped."""

SOURCE = """
from torch.utils.checkpoint import checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.spare = nn.Linear(23, 17), nn.Linear(3, 3)
        self.first, self.twice = nn.Linear(6, 23), nn.Linear(23, 23)
    def forward(self, rows):
        rows = self.first(rows)
        for _ in range(2):
            rows = checkpoint(self.twice, rows, use_reentrant=True)
        return self.last(rows)
torch.manual_seed(pglife.current().rank)
with pglife.stage("train", resume="run") as stage:
    model = stage.ddp(Net(), static_graph=True, bucket_cap_mb=0.001)
    for step in stage.lockstep(range(5), keep=True):
        model.zero_grad()
        model(torch.randn(4, 6)).square().mean().backward()
        for each in model.parameters():
            if each.grad is not None:
                each.data -= each.grad
        work()
RESULT = model.module
"""


def test_three_ranks_end_with_the_same_bits(oracle):
    assert oracle.run(SOURCE, 3, stop_after=2).error == "Stopped"
    found, expected = oracle.compare(SOURCE, 3)
    assert found.results == expected.results
    assert 0 < found.work < expected.work
