"""python -m dev.opcheck SERVER --device gpu --precision bf16 [-k PATTERN] [--large]"""

import argparse
import shlex
import sys

from . import Server, ServerError, check, select
from .checker import DTYPES, HEADING


def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.opcheck", description="Check a back end against PyTorch.")
    parser.add_argument("server", help="a build of dev/op_server.c, after any launcher: 'valgrind SERVER'")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--threads", type=int, default=0, help="of the CPU back end (default: every core)")
    parser.add_argument(
        "-k", metavar="PATTERN", default="", help="only cases that match this regular expression"
    )
    parser.add_argument("--large", action="store_true", help="add cases of the size of GPT-2 124M")
    options = parser.parse_args()

    cases = select(options.k, options.large)
    if not cases:
        parser.error(f"no case matches {options.k!r}")
    failures = []
    try:
        with Server(
            shlex.split(options.server), options.device, options.precision, options.threads
        ) as server:
            print(f"{server.name}, {options.precision}\n{HEADING}")
            for case in cases:
                results = check(server, case)
                print(*results, sep="\n", flush=True)
                failures += [result for result in results if not result.passed]
    except (ServerError, OSError) as error:
        sys.exit(str(error))
    if failures:
        sys.exit("\n".join(["\nOff:", *(f"{r.case}: {r.output}: {r.fault}" for r in failures)]))
    print(f"\nAll {len(cases)} cases passed.")


if __name__ == "__main__":
    main()
