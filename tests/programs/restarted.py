import os
import runpy

import pglife

with pglife.stage("a") as s:
    s.barrier()
    if s.rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)
runpy.run_module("tests.support.two_stages", run_name="__main__")
