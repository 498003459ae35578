"""Rewrites each given model under a cap on memory and CPU time, and prints how each one ended.

python tests/support/capped.py OUT MODEL...
"""

import json
import resource
import sys
import time
from pathlib import Path

import tf_cluster_pass as tcp

SPARE_BYTES = 3 * 2**30  # protobuf 4 reserves over 1 GiB to parse five million nodes
SECONDS_PER_MODEL = 20


def lower(limit, value):
    resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))


def main(out, *models):
    tcp.devices()  # TensorFlow's own address space is no part of the cap
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    lower(resource.RLIMIT_CORE, 0)
    lower(resource.RLIMIT_AS, pages * resource.getpagesize() + SPARE_BYTES)
    for model in models:
        lower(resource.RLIMIT_CPU, int(time.process_time()) + SECONDS_PER_MODEL)
        try:
            tcp.rewrite(model, out)
        except tcp.ClusterPassError as error:
            print(json.dumps([model, str(error)]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
