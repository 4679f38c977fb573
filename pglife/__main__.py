import sys

from pglife._cli.main import main

sys.exit(main())
