"""``python -m pglife``, which is the same as the ``pglife`` command."""

import sys

from pglife._cli.main import main

sys.exit(main())
