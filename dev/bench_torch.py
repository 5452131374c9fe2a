"""What PyTorch's contenders in the benchmark share: their flags, their clock and the trainer's JSON lines."""

import argparse
import json
import time

import torch


def emit(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}))


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--threads", type=int, required=True)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    emit("start")
    return options


def end(device: torch.device) -> None:
    emit("end", memory_mib=None if device.type == "cpu" else torch.cuda.max_memory_allocated(device) / 2**20)


def milliseconds(device: torch.device) -> float:
    """The time when the device has finished its work."""
    if device.type != "cpu":
        torch.cuda.synchronize(device)
    return 1e3 * time.perf_counter()


def trainer_precision(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16
