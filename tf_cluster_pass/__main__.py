"""`python -m tf_cluster_pass` is the tf-cluster-pass program."""

import sys

from tf_cluster_pass.cli import main

if __name__ == "__main__":
    sys.exit(main())
