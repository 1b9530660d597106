"""BatchDedup and BatchGC on the paper's workload at 1/100, through the real commit path."""

import os

from benchmarks.batch.peers import compare_with_sql
from benchmarks.batch.scaling import measure_scaling
from benchmarks.batch.workload import Workload
from benchmarks.figures import create_parser, run_and_print
from coldfold.tuning import tune_process
from tests.servers.tools import get_java_home

parser = create_parser(__doc__)
parser.add_argument(
    "--scaling", action="store_true", help="other shapes and sizes instead; needs 60 GB of disk"
)
parser.add_argument("--files", type=int, default=Workload.files, help="in the first batch; a multiple of 3")
parser.add_argument("--file-blocks", type=int, default=Workload.file_blocks)
arguments = parser.parse_args()

os.environ.update(JAVA_HOME=str(get_java_home()), SPARK_LOCAL_IP="127.0.0.1")
tune_process()
workload = Workload(arguments.files, arguments.file_blocks)
run_and_print(
    arguments,
    lambda directory: (measure_scaling if arguments.scaling else compare_with_sql)(directory, workload),
)
