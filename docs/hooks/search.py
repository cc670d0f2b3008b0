"""Rewrites the search index, so that flags are found and a method's hit names its class.

The search splits words at a hyphen, and reads a leading one as "not". Flags are therefore indexed
with U+2010, a hyphen that it takes for a letter, and `assets/search.js` respells queries alike.
"""

import json
import re
from pathlib import Path
from typing import Any

_FLAG = re.compile(r"(?<![\w-])(?:--[a-z][\w-]*|-[a-z]\b)")
_MEMBER = re.compile(r"api/#.*\.([A-Z]\w*)\.\w+")


def on_post_build(config: Any) -> None:
    path = Path(config.site_dir) / "search" / "search_index.json"
    index = json.loads(path.read_text("utf-8"))
    index["docs"] = rewritten(index["docs"])
    path.write_text(json.dumps(index), "utf-8")


def rewritten(sections: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept = {}
    for section in sections:
        key = section["location"]
        section = section | {"text": _FLAG.sub(_as_one_word, section["text"])}
        if member := _MEMBER.fullmatch(key):
            # A method that two classes inherit is one hit, which ranks below the classes' own.
            key = (section["title"], section["text"])
            section |= {"title": f"{member[1]}.{section['title']}", "boost": 0.5}
        kept[key] = section
    return list(kept.values())


def _as_one_word(flag: re.Match[str]) -> str:
    """The hidden copy lets a search for "dry run" still find `--dry-run`."""
    return flag[0].replace("-", "\N{HYPHEN}") + f"<span hidden>{flag[0]}</span>"
