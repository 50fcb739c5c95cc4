"""`moray bench kernels`, with each installed peer beside it, and whether the speed targets are met.

    python -m benchmarks.peers --ops ssu,ssu-deferred --models nemotron

The peers are vllm==0.26.0, humming-kernels==0.1.21.post1, flashinfer-python and fla-core==0.6.2.
"""

import argparse
import sys

from benchmarks.peers.contenders import InstalledPeers
from benchmarks.peers.report import print_verdicts
from moray.bench.kernels.run import run
from moray.cli.bench_kernels import add_arguments
from moray_worker.contract.errors import StartupError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_arguments(parser)
    arguments = parser.parse_args()
    try:
        run(arguments.ops, arguments.models, arguments.json, InstalledPeers(), print_verdicts)
    except StartupError as error:
        sys.exit(f"error: {error}")
