"""Short walks from a source: friends of friends, similar items, and what follows what.

A walk steps from the source to a partner, to someone who also met that partner (a peer), and on to
the peer's partners. Each step multiplies its mass by powers of ages, ranks and degrees. There are
several sets of exponents, and all are learned. A walk follows a bounded number of edges from each
node, so its cost does not grow with the graph.
"""

from typing import NamedTuple

from torch import Tensor, nn

from tgplug.graph import ragged
from tgplug.graph.arrays import cast, floats, library
from tgplug.graph.ragged import Grid, count_by, gather, pair_key, pick, reduce_by, spread, where_set
from tgplug.models.prior.layers import PowerLaws
from tgplug.models.prior.partners import Partners
from tgplug.models.prior.signals import Moment, log_count

PARTNERS = 32
"""How many of a source's latest partners the walks start from."""
# Meetings to read for a source in all, and the most for one partner.
_MEETINGS = 1024
_MEETINGS_OF_ONE = 256
_FEWEST_PEERS = 32
_MOST_PEERS = 768
_PARTNERS_OF_PEER = 24
# What follows what: around the newest meetings with the latest partners, this far back and on.
_LATEST = 4
_NEWEST_MEETINGS = 16
_BEFORE = 2
_AFTER = 4
# Logarithms are taken relative to these, so that the masses start near 1.
_USUAL_AGE = 8.0
_USUAL_DEGREE = 2.0
WALK_DIM = 12


class Arrivals(NamedTuple):
    """P walks that end in `cells` of the grid, with their `mass` [4, P]."""

    cells: Tensor
    mass: Tensor


class _Meetings(NamedTuple):
    """P events in which a `peer` met a partner of the source in `row`."""

    row: Tensor
    peer: Tensor
    e_id: Tensor
    mass: Tensor
    closeness: Tensor
    """A mass that needs no training, by which peers are chosen."""
    is_recent: Tensor


class Walks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        none = [0.0] * 4
        self.to_partner = PowerLaws(
            [1, 1, 1, 1],
            rank=[0, -1, -0.5, 0],
            age=[0, 0, 0, -0.3],
            degree=[-0.5, -0.5, 0, -0.5],
            count=none,
            received=none,
        )
        self.to_peer = PowerLaws(none, age=[0, 0, -0.3, 0], apart=[0, 0, 0, -0.4], received=none)
        self.at_peer = PowerLaws(
            none,
            first=[1.5, 0, 0, 0],
            second=[0, 1, 0, 0],
            third=[0, 0, 1, 0],
            fourth=[0, 0, 0, 1.5],
            degree=[-0.5] * 4,
        )
        self.from_peer = PowerLaws(none, age=[0, -0.3, -0.5, -0.3], apart=none, received=none)
        self.to_next = PowerLaws(
            [0, -0.6, 0, -0.6],
            age=[0, 0, -0.3, -0.3],
            apart=[0, -0.3, 0, -0.3],
            steps=[-0.5, 0, 0, 0],
            onward=[0.5, 0, 0.5, 0],
        )

    def forward(self, partners: Partners, grid: Grid) -> list[Arrivals]:
        """The walks that end at a peer, at a peer's latest partners, and next to a meeting."""
        moment = partners.moment
        met = self._meetings(moment, partners)
        keys, peer_of = ragged.distinct(pair_key(met.row, met.peer))
        row, peer = ragged.split_key(keys)
        likeness = ragged.sum_by(peer_of, met.mass, len(keys))
        cells = grid.cells(row, peer)
        order, is_close = _closest(row, peer_of, met, len(partners.src))
        listed, close, recent = ragged.where_each(cells >= 0, is_close, met.is_recent)
        closest = order[close]
        last_met = reduce_by(peer_of, met.e_id, len(keys), "amax")[closest]
        peers = row[closest], peer[closest], pick(likeness, closest), last_met
        return [
            Arrivals(gather(cells, listed), pick(likeness, listed)),
            self._from_peers(moment, *peers, grid),
            self._next_to(moment, met, recent, grid),
        ]

    def _meetings(self, moment: Moment, partners: Partners) -> _Meetings:
        xp = library(partners.src)
        index = moment.wanted("fresh")
        chosen = where_set(partners.rank < PARTNERS)
        row = partners.row[chosen]
        rank = partners.rank[chosen]
        last = partners.last[chosen]
        now = moment[row]
        start, count = index.before(partners.node[chosen], now.cut)
        log_rank = log_count(rank)
        degree = log_count(count)
        mass = self.to_partner(
            rank=log_rank,
            age=now.age(last) - _USUAL_AGE,
            degree=degree - _USUAL_DEGREE,
            count=log_count(partners.events[chosen]),
            received=partners.sent[chosen] == 0,
        )
        siblings = count_by(row, len(partners.src))[row]
        taken = xp.minimum(count, (_MEETINGS // siblings).clip(max=_MEETINGS_OF_ONE))
        if partners.weight is not None:
            mass = mass * partners.weight[chosen]
            taken = taken * (partners.weight[chosen] > 0)

        partner, places = spread(start + count - taken, taken)
        peer = index.across(places)
        others = where_set(peer != gather(partners.src[row], partner))
        partner, places, peer = (gather(each, others) for each in (partner, places, peer))
        entries = index.at(places)
        row = gather(row, partner)
        e_id = entries >> 1
        age = moment[row].age(e_id) - _USUAL_AGE
        apart = _apart(e_id, gather(last, partner))
        step = self.to_peer(age=age, apart=apart, received=entries & 1)
        closeness = xp.exp(gather(-0.5 * (degree + log_rank), partner) - 0.2 * age)
        recent_from = start + count - _NEWEST_MEETINGS * (rank < _LATEST)
        mass = _weighed(pick(mass, partner) * step, moment[row], e_id)
        is_recent = places >= gather(recent_from, partner)
        return _Meetings(row, peer, e_id, mass, closeness, is_recent)

    def _from_peers(
        self, moment: Moment, row: Tensor, peer: Tensor, likeness: Tensor, met: Tensor, grid: Grid
    ) -> Arrivals:
        index = moment.wanted("fresh")
        start, count = index.before(peer, moment[row].cut)
        first, second, third, fourth = library(peer).log(likeness + 1e-4)
        degree = log_count(count) - _USUAL_DEGREE
        mass = self.at_peer(first=first, second=second, third=third, fourth=fourth, degree=degree)
        taken = count.clip(max=_PARTNERS_OF_PEER)
        origin, places, cells = _listed(moment, row, start + count - taken, taken, grid)
        entries = index.at(places)
        now = moment[gather(row, origin)]
        e_id = entries >> 1
        apart = _apart(e_id, gather(met, origin))
        step = self.from_peer(age=now.age(e_id) - _USUAL_AGE, apart=apart, received=entries & 1)
        return Arrivals(cells, _weighed(pick(mass, origin) * step, now, e_id))

    def _next_to(self, moment: Moment, met: _Meetings, recent: Tensor, grid: Grid) -> Arrivals:
        xp = library(recent)
        index = moment.wanted("fresh")
        row = met.row[recent]
        peer = met.peer[recent]
        meeting = met.e_id[recent]
        start, count = index.before(peer, moment[row].cut)
        centre = start + index.search(start, count, meeting)
        first = xp.maximum(start, centre - _BEFORE)
        end = xp.minimum(start + count, centre + _AFTER + 1)
        origin, places, cells = _listed(moment, row, first, end - first, grid)
        steps = places - gather(centre, origin)
        now = moment[gather(row, origin)]
        e_id = index.at(places) >> 1
        step = self.to_next(
            age=now.age(e_id) - _USUAL_AGE,
            apart=_apart(e_id, gather(meeting, origin)),
            steps=xp.log(floats(abs(steps).clip(min=1))),
            onward=xp.sign(steps),
        )
        mass = pick(met.mass, gather(recent, origin)) * step * (steps != 0)
        return Arrivals(cells, _weighed(mass, now, e_id))


def _closest(row: Tensor, peer_of: Tensor, met: _Meetings, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's peers, the closest first, and which of them to go on from.

    Where a source meets most peers only once, each says little and many are needed. Where it meets
    the same ones again and again, the closest few tell all.
    """
    xp = library(row)
    closeness = reduce_by(peer_of, met.closeness, len(row), "sum")
    distance = (1 << 31) - 1 - cast(closeness.view(xp.int32), xp.int64)  # They sort as the floats.
    peers, meetings = (count_by(owner, rows) for owner in (row, met.row))
    wanted = (_MOST_PEERS * (floats(peers) / floats(meetings)) ** 4).clip(min=_FEWEST_PEERS)
    numbers = ragged.positions(row)
    _, order = ragged.sort_by(pair_key(row, distance), numbers)
    place = numbers - gather(peers.cumsum(0) - peers, row)
    return order, place < gather(wanted, row)


def _listed(
    moment: Moment, row: Tensor, first: Tensor, count: Tensor, grid: Grid
) -> tuple[Tensor, Tensor, Tensor]:
    """Of ranges of the index, the edges that lead to a candidate: their range, place and cell."""
    origin, places = spread(first, count)
    cells = grid.cells(gather(row, origin), moment.wanted("fresh").across(places))
    listed = where_set(cells >= 0)
    return gather(origin, listed), gather(places, listed), gather(cells, listed)


def _apart(e_id: Tensor, other: Tensor) -> Tensor:
    return log_count(abs(e_id - other)) - _USUAL_AGE


def _weighed(mass: Tensor, moment: Moment, e_id: Tensor) -> Tensor:
    weight = moment.weight(e_id)
    return mass if weight is None else mass * weight
