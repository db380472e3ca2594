import sys

from nbmem.cli import main

sys.exit(main())
