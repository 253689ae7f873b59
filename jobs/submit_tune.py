"""`fishray tune` as a Ray job. It takes the same arguments as the command, and joins the cluster that runs it:

ray job submit --working-dir jobs -- python submit_tune.py RESULTS --out DIR --config tune.yaml
"""

import sys

from fishray.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "tune")
    main()
