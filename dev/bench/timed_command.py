"""Times a whole `llmhip` command, as a contender: python -m dev.bench.timed_command ARGUMENT..."""

import json
import subprocess
import sys
import time


def main() -> None:
    print(json.dumps({"event": "start"}))
    before = time.perf_counter()
    subprocess.run([sys.executable, "-m", "llmhip", *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
    print(json.dumps({"event": "sample", "ms": 1e3 * (time.perf_counter() - before)}))


if __name__ == "__main__":
    main()
