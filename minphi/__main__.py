import sys

from minphi.cli.main import main

sys.exit(main())
