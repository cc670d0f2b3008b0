"""TGOnline's baselines, written on tgplug's public names alone.

GAE, GAT and GIN use PyG's layers, and a test holds LightGCN to PyG's model. The others were read
against their authors' code, and each class says how it differs. SPMF is MF with the preset `spmf`,
read against the version in SML's code.

TGAT is the built-in `tgat`. Unlike the authors', it uses PyG's `TransformerConv` with no layer norm
or MLP after it, scores by a dot product, and encodes the logarithm of a time gap at fixed
frequencies.
"""

import torch
from torch_geometric.data import TemporalData

from benchmarks.rivals.baselines.incremental import IGC, SML
from benchmarks.rivals.baselines.metadygnn import MetaDyGNN
from benchmarks.rivals.baselines.recurrent import JODIE, GRU4Rec
from benchmarks.rivals.baselines.snapshots import DIDA, VGRNN, DySAT, Euler, EvolveGCN
from benchmarks.rivals.baselines.static import GAE, GAT, GIN, MF, LightGCN
from tgplug import TemporalModel
from tgplug.models import build_model

_PLAIN = {kind.__name__: kind for kind in (MF, GAE, GAT, GIN, LightGCN, GRU4Rec, SML, IGC)}
_BY_SNAPSHOT = {kind.__name__: kind for kind in (VGRNN, Euler, DySAT, DIDA)}
_BY_SNAPSHOT["EvolveGCN-O"] = EvolveGCN
NAMES = (*_PLAIN, *_BY_SNAPSHOT, "JODIE", "TGAT", "MetaDyGNN")


def build(name: str, past: TemporalData, num_nodes: int, periods: int, seed: int) -> TemporalModel:
    """An untrained baseline. Its snapshots, if it has any, are as long as a period of `past`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if name in _PLAIN:
            return _PLAIN[name](num_nodes)
        if name in _BY_SNAPSHOT:
            return _BY_SNAPSHOT[name](num_nodes, len(past.t) // periods)
        if name == "JODIE":
            return JODIE(num_nodes, past.msg.size(1), float(past.t[-1] - past.t[0]) / periods)
        tgat = build_model("tgat", past, num_nodes=num_nodes, seed=seed)
        return {"TGAT": lambda: tgat, "MetaDyGNN": lambda: MetaDyGNN(tgat)}[name]()
