"""Kills commands at chosen moments, in forks, which need not import torch again."""

import os
import shutil
import signal
import sys

from tgplug.cli import app


def start(command, folder, *arguments, watched="", kill_at=None):
    """In a child, killed at the `kill_at`-th line that it runs of the files named `watched`."""
    if child := os.fork():
        return child
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        if watched not in frame.f_code.co_filename:
            return None
        lines += event == "line"
        if lines == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    try:
        if watched:
            sys.settrace(trace)
        app([command, str(folder), *map(str, arguments), "--json"], standalone_mode=False)
        (folder / "lines").write_text(str(lines))
    finally:
        os._exit(0)


def interrupt_each_change(first, file, other_file):
    """Beside the folder `first`, leave a copy of it for each run."""

    def copy(folder, name):
        return shutil.copytree(folder, first.with_name(name))

    updated, watched = first.with_name("whole-update"), "storage/files.py"
    for before, command, *arguments in (
        (first, "update", file, "--device=cpu"),
        (updated, "rollback"),
        (updated, "forget", "--source", "u3"),
    ):
        whole = copy(before, f"whole-{command}")
        os.waitpid(start(command, whole, *arguments, watched=watched), 0)
        total = int((whole / "lines").read_text())
        for moment in range(total, 0, -(total // 6)):
            folder = copy(before, f"killed-{command}-{moment}")
            child = start(command, folder, *arguments, watched=watched, kill_at=moment)
            assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
            if command == "update":
                os.waitpid(start(command, copy(folder, f"again-{moment}"), file, "--device=cpu"), 0)
    both = copy(first, "both")
    for child in [start("update", both, one, "--device=cpu") for one in (file, other_file, file)]:
        os.waitpid(child, 0)
