"""`clock_server.py SECONDS serve ...` is the command line, with a clock that is that far ahead."""

import sys
import time

from turnwire_server.cli import main
from turnwire_server.util.clock import Clock

ahead = float(sys.argv.pop(1))
Clock.now = lambda _: time.time() + ahead
main()
