"""Writes a benchmark's figures as JSON, with what is needed to repeat them."""

import json
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import tgplug
from benchmarks import results


def data_file(name: str) -> Path:
    if "TGPLUG_DATA" not in os.environ:
        sys.exit(f"Set TGPLUG_DATA to the folder that holds {name}.")
    return Path(os.environ["TGPLUG_DATA"]) / name


def record(name: str, rows: list[dict[str, Any]], *, seeds: list[int]) -> None:
    script = Path(sys.argv[0]).stem
    report = {
        "command": " ".join(["python -m benchmarks", script, *sys.argv[1:]]),
        "hardware": {"cpu": _cpu(), "cores": os.cpu_count(), "threads": torch.get_num_threads()},
        "versions": {
            "python": platform.python_version(),
            "tgplug": tgplug.__version__,  # Known in a checkout that is not installed, too.
            **{package: version(package) for package in ("torch", "torch-geometric")},
        },
        "seeds": seeds,
        "rows": rows,
    }
    results.path(name).write_text(json.dumps(report, indent=1) + "\n")


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor()
