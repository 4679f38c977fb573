"""The script that every launcher starts, unchanged. Each rank leaves its result in a file."""

import json
import os
from pathlib import Path

from tests.support import training

if __name__ == "__main__":
    Path(f"result{os.getpid()}.json").write_text(json.dumps(training.two_stages()))
