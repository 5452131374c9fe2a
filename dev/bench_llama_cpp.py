"""Times llama.cpp's decoding by its own benchmark, which leaves the choice of each token out."""

import json
import subprocess
import sys


def main() -> None:
    model, tokens, threads = sys.argv[1:]
    flags = ["-m", model, "-p", "0", "-n", tokens, "-t", threads, "-r", "1", "-o", "json"]
    (result,) = json.loads(subprocess.check_output(["llama-bench", *flags], stderr=subprocess.DEVNULL))
    print(
        json.dumps({"event": "start"}),
        json.dumps({"event": "sample", "ms": result["avg_ns"] / 1e6}),
        sep="\n",
    )


if __name__ == "__main__":
    main()
