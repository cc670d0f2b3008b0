import json
import sys
from unittest import mock

import pytest

from tgplug.cli import main


def run(capsys, *arguments, code=0):
    """The command's JSON, or its standard error if it is to fail."""
    argv = ["tgplug", *map(str, arguments), "--json"]
    with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as stop:
        main()
    out, err = capsys.readouterr()
    assert stop.value.code == code, err
    return err if code else json.loads(out)


def write_events(path, events, *, user="u{}", item="{:03}"):
    rows = zip(events.src.tolist(), events.dst.tolist(), events.t.tolist(), strict=True)
    lines = [f"{user.format(u)},{item.format(v)},{t}\n" for u, v, t in rows]
    path.write_text("user,item,time\n" + "".join(lines))
    return path
