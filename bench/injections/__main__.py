import subprocess
import sys

from bench import contenders

sys.exit(subprocess.call([contenders.agentdojo_python(), "-m", "bench.injections.gates", *sys.argv[1:]]))
