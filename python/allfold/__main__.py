import sys

from allfold.cli import main

sys.exit(main())
