import subprocess
import sys

import pglife

if sys.argv[1:]:
    try:
        with pglife.world(rendezvous_timeout=0.5):
            sys.exit("the helper has met a job")
    except pglife.RendezvousError:
        sys.exit()

with pglife.stage("train") as stage:
    if stage.rank == 1:
        subprocess.run([sys.executable, __file__, "helper"], check=True, timeout=80)
