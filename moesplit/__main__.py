import sys

from moesplit.cli.main import main

sys.exit(main())
