"""The first release's code, for the benchmarks that compare with it."""

import shutil
import subprocess
from pathlib import Path

ROOT, FIRST_RELEASE = Path(__file__).parents[1], "eedcbb7"


def first_release(folder: Path) -> Path:
    """Unpacks it into `folder`. A Python that starts there imports that `tgplug`."""
    archive = folder / "code.tar"
    subprocess.run(["git", "archive", "-o", archive, FIRST_RELEASE], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder / "code")
    return folder / "code"
