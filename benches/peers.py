"""speed.py and storms.py as tables."""

import math
from functools import partial

import speed
import storms
from report import Options, Row, Rows, Table
from servers import PEERS

STORM_TARGETS = {
    "stampede": "1 call, under 350 ms",
    "fleet_stampede": "1 call, under 600 ms",
    "penetration": "at most 150",
    "avalanche": "a peak of at most 60",
}


async def workload(load: speed.Workload, options: Options) -> Rows:
    cost = await speed.compare(load, ["seawall", *options.peers], options.rounds, math.ceil(options.seconds))
    cells = [f"{cost[name]:.1f}" if name in cost else "" for name in ["seawall", *PEERS]]
    if options.peers:
        lead = min(cost[name] for name in options.peers) / cost["seawall"]
        yield Row([*cells, f"{lead:.2f}x"], f"at least {load.target:g}x", lead >= load.target)
    else:
        yield Row(cells)


async def storm(name: str, options: Options) -> Rows:
    met, ours = await storms.STORMS[name]("seawall")
    theirs = [(await storms.STORMS[name](peer))[1] if peer in options.peers else "" for peer in PEERS]
    yield Row([ours, *theirs], STORM_TARGETS.get(name, "0"), met)


SPEED = Table(
    "Speed, in µs of CPU a request",
    ["seawall", *PEERS, "Lead over the best"],
    {name: partial(workload, load) for name, load in speed.WORKLOADS.items()},
)
STORMS = Table("Storms", ["seawall", *PEERS], {name: partial(storm, name) for name in storms.STORMS})
