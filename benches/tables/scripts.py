"""The scripts that also run alone, as tables."""

import math
from functools import partial

from benches.harness.report import Options, Row, Rows, Table
from benches.harness.servers import PEERS
from benches.standalone import overload, speed, storms

STORM_TARGETS = {
    "stampede": "1 call, under 350 ms",
    "fleet_stampede": "1 call, under 600 ms",
    "penetration": "at most 150",
    "avalanche": "a peak of at most 60",
}
OVERLOAD_TARGETS = {
    "cold_start": "at least 45/s, at most 50 at once",
    "outage": "none fails, calls under 5% of misses, normal in 5 s",
    "sale_unlocked": "oversells",
    "sale_locked": "100 sold",
    "sale_losing_a_node": "100 sold",
    "fleet_limit": "90/s to 110/s",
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


async def scenario(name: str, _: Options) -> Rows:
    met, figures = await overload.SCENARIOS[name]()
    yield Row([figures], OVERLOAD_TARGETS.get(name, ""), met)


SPEED = Table(
    "Speed, in µs of CPU a request",
    ["seawall", *PEERS, "Lead over the best"],
    {name: partial(workload, load) for name, load in speed.WORKLOADS.items()},
)
STORMS = Table("Storms", ["seawall", *PEERS], {name: partial(storm, name) for name in storms.STORMS})
OVERLOAD = Table("Overload, outages and locks", ["seawall"], {name: partial(scenario, name) for name in overload.SCENARIOS})
