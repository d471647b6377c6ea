"""How long hits take at half of the rate that HAProxy can reach."""

import contextlib
import statistics

from benches.harness.cost import Subject, subject
from benches.harness.origin import calls, origin
from benches.harness.paced import Answers, paced
from benches.harness.report import Options, Row, Rows, Table
from benches.harness.traffic import send_for
from benches.tables.hits import PLAIN

COLUMNS = ["p50, ms", "p99, ms", "p99.9, ms"]


async def paced_hits(on: Subject, rate: float, seconds: float) -> Answers:
    before = await calls(on.upstream)
    answers = (await paced(on.server, on.load.traffic, rate, seconds, spin=True)).all_200()
    forwarded = await calls(on.upstream) - before - 1
    assert forwarded <= 10 + rate * seconds / 1000, f"{forwarded} requests were not hits"
    return answers


def quantile(rounds: list[Answers], share: float) -> float:
    return statistics.median(answers.ms(share) for answers in rounds)


def quantiles(rounds: list[Answers]) -> list[str]:
    return [f"{quantile(rounds, share):.3f}" for share in (0.5, 0.99, 0.999)]


async def half_rate(options: Options) -> Rows:
    async with contextlib.AsyncExitStack() as stack:
        upstream = await stack.enter_async_context(origin())
        names = dict.fromkeys(["seawall", *options.peers, "haproxy"])
        subjects = {name: await subject(stack, name, upstream, PLAIN) for name in names}
        tops = [(await send_for(subjects["haproxy"].server, PLAIN.traffic, options.seconds)).rate for _ in range(options.rounds)]
        rate = options.scale * statistics.median(tops) / 2
        runs: dict[str, list[Answers]] = {name: [] for name in names}
        for _ in range(2 * options.rounds - 1):  # a tail is noisier than a mean
            for name, on in subjects.items():
                runs[name].append(await paced_hits(on, rate, 2 * options.seconds))
    ours = runs.pop("seawall")
    best = min(quantile(rounds, 0.99) for rounds in runs.values())
    yield Row(["seawall", f"{rate:,.0f}", *quantiles(ours)], "p99 no worse than any peer's", quantile(ours, 0.99) <= best)
    for name, rounds in runs.items():
        yield Row([name, f"{rate:,.0f}", *quantiles(rounds)])


TABLE = Table("Latency of hits at half of HAProxy's top rate", ["Proxy", "Requests a second", *COLUMNS], {"half_rate": half_rate})
