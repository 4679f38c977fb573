"""Which generators a piece of code seeds before anything could have used them."""

import random

import numpy as np
import pytest
import torch

import pglife
from pglife._resume.reach.reseeding import seeded_first


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("torch.manual_seed(0)", "torch"),
        ("stage = pglife.current(); torch.manual_seed(args.seed + stage.rank)", "torch"),
        ("torch.manual_seed(seed=1); seed_all(1); torch.rand(1)", "numpy python torch"),
        ("seed_all(1); torch.manual_seed(1)", "numpy python"),
        ("x = torch.rand(1); torch.manual_seed(0)", ""),
        ("torch.manual_seed(torch.initial_seed() + 1)", ""),
        ("torch.manual_seed(args.draw())", ""),
        ("state = np.random.get_state(); np.random.seed(0)", ""),
        ("args.generator.manual_seed(0)", ""),
        ("args.fixed and torch.manual_seed(0)", ""),
        ("with torch.random.fork_rng(): torch.manual_seed(0)", ""),
    ],
)
def test_only_the_very_start_counts(body, expected):
    names = {"torch": torch, "np": np, "pglife": pglife, "seed_all": seed_all}
    exec(f"def stage(args):\n    {body}\n    return args", names)
    assert sorted(seeded_first(names["stage"].__code__, names)) == expected.split()
