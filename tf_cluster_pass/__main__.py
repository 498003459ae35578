import sys

from tf_cluster_pass.cli import main

if __name__ == "__main__":
    sys.exit(main())
