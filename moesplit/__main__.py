import sys

from moesplit.cli import main

sys.exit(main())
