import os

import pytest

pytest.main(["--junitxml=junit" + os.environ["RANK"]])
