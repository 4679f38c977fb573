"""What the trainers' callbacks add to a checkpoint loads without running a pickle."""

import io

import numpy as np
import torch

from pglife.integrations import _plain as plain


def test_values_come_back_through_weights_only():
    tensors = [torch.empty(0, 2), torch.tensor(1.5, dtype=torch.bfloat16), torch.eye(2).T]
    arrays = [np.zeros(0), np.arange(4, dtype=np.uint32), np.float32(2)]
    value = {("a", 0): (b"", b"x", 2**100, None, {1}), "tensors": tensors, "arrays": arrays}
    file = io.BytesIO()
    torch.save(plain.encode(value), file)
    file.seek(0)
    found = plain.decode(torch.load(file, weights_only=True), torch.device("cpu"))
    assert repr(found) == repr(value)
