import sys

from inspector.compat.command import main

sys.exit(main())
