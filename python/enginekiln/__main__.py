import sys

from enginekiln.cli import main

sys.exit(main())
