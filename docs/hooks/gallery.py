"""Makes a page, a script and a notebook of each `gallery/*.py`, and an index in the nav's order.

The scripts are in jupytext's percent format. A cell tagged `check` asserts what the text claims
about the output. The build runs it, and readers do not see it.
"""

import html
import re
from pathlib import Path

import jupytext
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbformat import NotebookNode

SCRIPTS = Path(__file__).parents[2] / "gallery"
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
_INTRODUCTION = """# Examples

Each example answers one question. It ran when this site was built, so its output and its plot are
real. All of them use small data sets that tgplug installs or that they generate, and take under a
minute on a CPU. For figures from full-length runs, see the [results](../results.md).
"""


def on_files(files: Files, config: MkDocsConfig) -> None:
    examples = {path.stem: jupytext.read(path) for path in SCRIPTS.glob("*.py")}
    made = {"index.md": _index(examples, config)}
    for name, example in examples.items():
        download = _for_download(example)
        made[f"{name}.md"] = _page(name, example)
        made[f"{name}.py"] = jupytext.writes(download, "py:percent")
        download.metadata = {"kernelspec": _KERNEL}
        made[f"{name}.ipynb"] = jupytext.writes(download, "ipynb")
    for name, content in made.items():
        files.append(File.generated(config, f"gallery/{name}", content=content))


def _page(name: str, example: NotebookNode) -> str:
    parts = []
    for cell in example.cells:
        if cell.cell_type == "markdown":
            parts.append(cell.source)
            continue
        parts.append(f"```python run{' hidden' * _is_check(cell)}\n{cell.source.strip()}\n```")
        if "plt.show()" in cell.source:
            parts.append(f'```python run hidden\nplt.savefig("{name}.png")\nplt.close()\n```')
            parts.append(f"![The plot that the code above draws](output/{name}.png)")
    parts.append(
        f"[Download the script]({name}.py){{ .md-button download={name}.py }}\n"
        f"[Download the notebook]({name}.ipynb){{ .md-button download={name}.ipynb }}"
    )
    return "\n\n".join(parts)


def _index(examples: dict[str, NotebookNode], config: MkDocsConfig) -> str:
    parts = [_INTRODUCTION]
    _, *sections = next(entry["Examples"] for entry in config.nav if "Examples" in entry)
    for ((title, entries),) in (section.items() for section in sections):
        parts += [f"## {title}", '<div class="grid cards gallery" markdown>']
        for (page,) in (entry.values() for entry in entries):
            name = Path(page).stem
            question, summary = examples[name].cells[0].source.removeprefix("# ").split("\n\n")[:2]
            plot = f"![{html.escape(question)}](output/{name}.png)"
            summary = " ".join(summary.split())
            parts.append(f"- [{plot} **{question}**]({name}.md)\n\n    {summary}")
        parts.append("</div>")
    return "\n\n".join(parts)


def _for_download(example: NotebookNode) -> NotebookNode:
    """Without the checks, and without links, which would lead nowhere."""
    cells = [NotebookNode(cell) for cell in example.cells if not _is_check(cell)]
    for cell in cells:
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", cell.source)
    return NotebookNode(example, cells=cells)


def _is_check(cell: NotebookNode) -> bool:
    return "check" in cell.metadata.get("tags", ())
