"""Tables of attributes, keyed by the user's own ids, on their way into a deployed model."""

import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from tgplug.errors import SettingError
from tgplug.io import IdMap, read_attributes
from tgplug.io.id_map import Role
from tgplug.io.parse.formats import Source
from tgplug.io.parse.keyed import beside
from tgplug.models.catalog import HEURISTICS
from tgplug.online import OnlineMetaWrapper

AttributeTables = Mapping[Role, Source | None]


class NewAttributes:
    """The `frames` that have rows, by role; the map with their `ids`; and what to note."""

    def __init__(
        self, tables: AttributeTables, ids: IdMap, earlier: Mapping[str, Any], layout: Any
    ) -> None:
        """Read each table as the `earlier` one of its role was read, beside events of `layout`."""
        self.frames: dict[Role, pd.DataFrame] = {}
        self.ids = ids
        self.notes = dict(earlier)
        self.forgotten = 0
        """How many rows were left out, since they are about a forgotten id."""
        for role, table in tables.items():
            if table is None:
                continue
            schema = earlier.get(role, {}).get("schema")
            found = beside(layout, read_attributes, table, self.ids, role=role, schema=schema)
            self.forgotten += found.forgotten
            if len(found.frame):
                self.ids = found.ids
                self.frames[role] = found.frame
                self.notes[role] = {"schema": list(map(_anonymous, found.schema))}

    def give_to(self, online: OnlineMetaWrapper) -> int:
        """Set the attributes, and say of how many nodes; of none, if the model had them all."""
        name = online.notes["recipe"]["model"]
        if self.frames and name in HEURISTICS:
            warnings.warn(f"{name} is a fixed rule, and ignores attributes.", stacklevel=3)
        if not self.frames or name in HEURISTICS:
            return 0
        if (held := online.history_model.node_attributes) is None:
            raise SettingError(
                "This model has no place for attributes. Fit it with source_features= "
                "(--source-features) or destination_features= (--destination-features), and, if "
                "it is your own, with prior=True."
            )
        online.ids = self.ids
        online.notes["attributes"] = self.notes
        before = held.snapshot()
        online.set_attributes(**{f"{role}s": frame for role, frame in self.frames.items()})
        is_repeat = all(before[key].equal(now) for key, now in held.snapshot().items())
        return 0 if is_repeat else sum(map(len, self.frames.values()))


def _anonymous(column: dict[str, Any]) -> dict[str, Any]:
    """The schema without its list of values, which no model needs and `forget` would miss."""
    if "values" not in column:
        return column
    return column | {"values": [], "shared": column["shared"] + len(column["values"])}
