"""Every benchmark, each in a process of its own. With --json, each prints one line."""

import subprocess
import sys

from benchmarks.figures import create_parser

create_parser(__doc__).parse_args()
for benchmark in (["benchmarks.batch"], ["benchmarks.batch", "--scaling"], ["benchmarks.agent"]):
    subprocess.run([sys.executable, "-m", *benchmark, *sys.argv[1:]], check=True)
