import ctypes
import os
import sys

import pglife

with pglife.stage("train") as s:
    os.write(1, f"pid {os.getpid()} of rank {s.rank}\n".encode())
    getattr(ctypes, sys.argv[1])(None).sleep(100)
