"""`python -m benchmarks NAME [OPTIONS]` runs one script. Without a name it lists them."""

import runpy
import sys
from pathlib import Path

FOLDER = Path(__file__).parent


def scripts() -> dict[str, str]:
    """The module of each file that can be run, by the file's name."""
    return {
        file.stem: ".".join(file.relative_to(FOLDER.parent).with_suffix("").parts)
        for file in sorted(FOLDER.rglob("[a-z]*.py"))
        if '\nif __name__ == "__main__":' in file.read_text("utf-8")
    }


def main() -> None:
    modules = scripts()
    listing = "\n".join(f"{name:20}{module}" for name, module in modules.items())
    if len(sys.argv) == 1:
        print(listing)
    elif sys.argv[1] in modules:
        runpy.run_module(modules[sys.argv.pop(1)], run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"There is no benchmark {sys.argv[1]!r}. These are the names:\n{listing}")


if __name__ == "__main__":
    main()
