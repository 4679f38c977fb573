"""Learn to balance a pole: actors play with a plain policy, and learners train a sharded one.

torchrun --nproc-per-node=4 examples/actor_learner.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pglife

ROUNDS, GAMES, STEPS, DISCOUNT = 25, 64, 100, 0.97


def move(state: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A fiftieth of a second of a cart and its pole, after Barto, Sutton and Anderson (1983)."""
    _, speed, angle, turning = state.unbind(1)
    push = (right * 20.0 - 10 + 0.05 * turning**2 * angle.sin()) / 1.1
    tilt = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - 0.05 * angle.cos() ** 2 / 1.1)
    change = speed, push - 0.05 * tilt * angle.cos() / 1.1, turning, tilt
    return state + 0.02 * torch.stack(change, 1)


@torch.no_grad()
def play(policy: nn.Module, record: torch.Tensor) -> None:
    """For each step of each game: the state, the action, and whether the pole was still up."""
    state = torch.rand(GAMES, 4, device=record.device) / 10 - 0.05
    is_up = torch.ones(GAMES, 1, device=record.device)
    for step in range(STEPS):
        right = policy(state).sigmoid().bernoulli()
        record[step] = torch.cat([state, right, is_up], 1)
        state = move(state, right[:, 0])
        is_up = is_up * (state[:, 2:3].abs() < 0.21)
        state = state * is_up


def learn(policy: nn.Module, optimizer: torch.optim.Optimizer, record: torch.Tensor) -> None:
    """One step of REINFORCE."""
    state, right, is_up = record.split([4, 1, 1], -1)
    returns = is_up.clone()
    for step in reversed(range(STEPS - 1)):
        returns[step] += DISCOUNT * returns[step + 1]
    usual = returns.sum(1, keepdim=True) / is_up.sum(1, keepdim=True).clamp(min=1)
    surprise = nn.functional.binary_cross_entropy_with_logits(
        policy(state), right, reduction="none"
    )
    optimizer.zero_grad()
    (surprise * (returns - usual) * is_up).mean().backward()
    optimizer.step()


def run() -> list[float]:
    """Gives the mean length of the games in each round."""
    stage = pglife.current()
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2), nn.Linear(2, 1))
    policy.to(stage.device)
    torch.manual_seed(stage.job_rank)
    if stage.part == "learner":
        fully_shard(policy, mesh=init_device_mesh(stage.device.type, (stage.size,)))
        optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    records = [torch.zeros(STEPS, GAMES, 6, device=stage.device) for _ in stage.parent.ranks]
    lengths = []
    for _ in range(ROUNDS):
        stage.transfer(policy, source="learner")
        if stage.part == "actor":
            play(policy, records[stage.parent.rank])
        dist.all_gather(records, records[stage.parent.rank].clone(), group=stage.parent.group)
        games = torch.cat([records[rank] for rank in stage.parts["actor"]], 1)
        lengths.append(games[..., 5].sum(0).mean().item())
        if stage.part == "learner":
            learn(policy, optimizer, games[:, stage.rank :: stage.size])
    return lengths


@pglife.world()
def main() -> None:
    root = pglife.current()
    if root.size < 2:
        raise SystemExit("An actor and a learner need two ranks. Start this with torchrun.")
    parts = {"actor": range(root.size // 2), "learner": range(root.size // 2, root.size)}
    lengths = pglife.split("pole", parts, share=True)(run)()["actor"]
    if root.rank == 0:
        print(f"the pole stays up for {lengths[0]:.0f} steps at first, and then {lengths[-1]:.0f}")


if __name__ == "__main__":
    main()
