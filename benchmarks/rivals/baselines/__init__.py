"""TGOnline's baselines, written on tgplug's public names alone."""

import torch
from torch_geometric.data import TemporalData

from benchmarks.rivals.baselines.dida import DIDA
from benchmarks.rivals.baselines.dysat import DySAT
from benchmarks.rivals.baselines.euler import Euler
from benchmarks.rivals.baselines.evolvegcn import EvolveGCN
from benchmarks.rivals.baselines.gae import GAE
from benchmarks.rivals.baselines.gat import GAT
from benchmarks.rivals.baselines.gin import GIN
from benchmarks.rivals.baselines.gru4rec import GRU4Rec
from benchmarks.rivals.baselines.igc import IGC
from benchmarks.rivals.baselines.jodie import JODIE
from benchmarks.rivals.baselines.lightgcn import LightGCN
from benchmarks.rivals.baselines.metadygnn import MetaDyGNN
from benchmarks.rivals.baselines.mf import MF
from benchmarks.rivals.baselines.sml import SML
from benchmarks.rivals.baselines.vgrnn import VGRNN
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
