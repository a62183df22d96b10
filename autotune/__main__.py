import os
import sys

from autotune.cli import main

status = main()
if status == 130:
    # Under -m, Python ends by SIGINT if the interrupt came inside an exec(), even though it was handled.
    os._exit(status)
sys.exit(status)
