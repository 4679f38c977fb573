import sys

import torch

import pglife

torch.__version__ = type(torch.__version__)("2.99.0")
pglife.world()(lambda: None)()
del sys.modules["torch.distributed.tensor"].DTensor
sys.modules["torch.distributed.tensor.debug"] = None
pglife.world()(lambda: print("opened"))()
