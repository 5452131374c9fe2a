"""Checks the operations of any back end against PyTorch in float64.

with Server(["build/op_server_emu"], "gpu", "bf16", env={"LLMHIP_EMU_ARCH": "gfx942"}) as server:
    results = [result for case in select("attention") for result in check(server, case)]
print(report(results))
assert all(result.passed for result in results)
"""

from .cases import Case, select
from .checker import Result, check, report
from .server import Server, ServerError

__all__ = ["Case", "Result", "Server", "ServerError", "check", "report", "select"]
