import sys

from kuji.cli import main

sys.exit(main())
