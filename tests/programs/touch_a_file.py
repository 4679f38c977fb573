import pathlib

import pglife

with pglife.stage("train") as stage:
    pathlib.Path(f"rank {stage.rank} of {stage.size}").touch()
