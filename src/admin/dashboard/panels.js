// Each panel of the page. `now` is the latest answer of /stats, and `before` is one from about ten seconds earlier.

const MAX_ROWS = 50;
const HOT_ROWS = 6;
const GROUPS = {
  cached: ["hit", "stale", "redis", "collapsed", "covered"],
  fetched: ["miss"],
  forwarded: ["uncached", "pass", "write", "shadow", "abandoned"],
  refused: ["gate", "limit", "breaker", "overload", "lock", "refused"],
};
const HITS = ["hit", "stale", "redis"];
const LOOKUPS = [...GROUPS.cached, "miss", "uncached"];

const sum = (outcomes, names) => names.reduce((total, name) => total + (outcomes?.[name] ?? 0), 0);
const nameOf = (row) => row.shape ?? row.route;
const idOf = (row) => `${row.route} ${row.shape}`;
const passesFilter = (...texts) => texts.join(" ").toLowerCase().includes($("filter").value.trim().toLowerCase());

/** Each route, followed by the shapes of the paths that it serves. */
function rowsOf({ routes, shapes }) {
  const byRoute = Map.groupBy(shapes, (shape) => shape.route);
  return routes.flatMap((route) => [route, ...(byRoute.get(route.route) ?? [])]);
}

function leftOut(rows) {
  const more = rows.length - MAX_ROWS;
  return more > 0 ? note(`${counted(more, "quieter row is", "quieter rows are")} left out. Use the filter to find one.`) : "";
}

function showAlerts({ health }) {
  show("alerts", ...health.map(({ level, text }) => element("p", level === "error" ? "bad" : "warn", text)));
}

function showWelcome({ totals, waiting, listen, upstream }) {
  $("welcome").hidden = totals.requests + waiting.requests > 0;
  const address = listen.replace(/^(0\.0\.0\.0|\[::\])/, location.hostname);
  const url = listen.startsWith("unix:") ? listen : `http://${address}`;
  show("directions", "Send requests to ", code(url), ". seawall passes them on to ", code(upstream), ".");
}

function showTiles(before, now) {
  const seconds = now.uptime_seconds - before.uptime_seconds;
  const gain = (read) => read(now.totals) - read(before.totals);
  const rate = (name) => (seconds ? count(gain((totals) => totals[name]) / seconds) : "–");
  const ratio = (read) => gain((it) => sum(read(it), HITS)) / gain((it) => sum(read(it), LOOKUPS));
  const [real, predicted] = [ratio((it) => it.outcomes), ratio((it) => it.shadow?.outcomes)];
  const tile = (name, value, more) => element("div", "card", note(name), element("strong", "", value), note(more));
  const waiting = now.waiting.requests ? `, ${count(now.waiting.requests)} waiting` : "";
  show("window", seconds ? `The large figures cover the last ${Math.round(seconds) || 1} s.` : "Measuring.");
  show(
    "tiles",
    tile("Requests a second", rate("requests"), `${count(now.totals.requests)} so far${waiting}`),
    tile("Upstream calls a second", rate("upstream_calls"), `${count(now.totals.saved)} saved so far`),
    now.totals.hit_ratio === null && now.totals.shadow
      ? tile("Predicted hit ratio", percent(predicted), `${percent(now.totals.shadow.hit_ratio)} so far`)
      : tile("Hit ratio", percent(real), `${percent(now.totals.hit_ratio)} so far`),
    tile("Mean upstream time", ...upstreamTime(gain, now)),
    tile("Cache memory", bytes(now.memory.bytes), `of ${bytes(now.memory.limit)}, ${counted(now.memory.entries, "entry", "entries")}`),
  );
}

/** A call that fails is often quick, and must not pass for a fast API. */
function upstreamTime(gain, { waiting, health }) {
  const calls = gain((it) => it.upstream_calls);
  const failed = gain((it) => it.upstream_errors) / calls;
  const isFailing = failed > 0.5 || health.some(({ about, level }) => about === "upstream" && level === "error");
  const value = isFailing ? element("span", "bad", "failing") : latency(gain((it) => it.upstream_seconds) / calls);
  if (calls) return [value, `${percent(failed)} of calls fail`];
  return [value, waiting.requests ? "no call has ended" : "no recent calls"];
}

function showTraffic(totals) {
  const points = totals.slice(1).map((now, index) => {
    const before = totals[index];
    const rate = (name) => (now[name] - before[name]) / (now.at - before.at);
    return { ago: totals.at(-1).at - now.at, requests: rate("requests"), upstream: rate("upstream_calls") };
  });
  drawChart($("traffic"), points, ["requests", "upstream"]);
}

function outcomeBar({ outcomes, requests }) {
  const bar = element("div", "bar");
  bar.title = Object.entries(outcomes).map(([name, number]) => `${name} ${count(number)}`).join(", ");
  for (const [group, names] of Object.entries(GROUPS)) {
    bar.appendChild(element("span", group)).style.width = `${(100 * sum(outcomes, names)) / (requests || 1)}%`;
  }
  return bar;
}

function nameCell(row) {
  const name = element("code", row.shape ? "shape" : "", nameOf(row));
  return [name, row.shadowed ? badge("quiet", "shadow") : "", row.breaker_open ? badge("bad", "breaker open") : ""];
}

/** Busy shapes must not push the other routes out of the table. */
function busiest(rows) {
  const kept = new Set(rows.toSorted((a, b) => b.requests - a.requests).slice(0, MAX_ROWS));
  return rows.filter((row) => kept.has(row));
}

function showRoutes(before, now) {
  const earlier = new Map(rowsOf(before).map((row) => [idOf(row), row.requests]));
  const seconds = now.uptime_seconds - before.uptime_seconds;
  const rows = rowsOf(now).filter((row) => (row.requests || row.route !== "(no route)") && passesFilter(nameOf(row)));
  const reasons = (row) => Object.entries(row.not_stored).sort((a, b) => b[1] - a[1]).slice(0, 3);
  const cells = (row) => [
    nameCell(row),
    seconds ? count((row.requests - (earlier.get(idOf(row)) ?? 0)) / seconds) : "–",
    count(row.requests),
    outcomeBar(row),
    percent(row.hit_ratio),
    element("span", row.errors ? "bad" : "quiet", count(row.errors)),
    row.shape ? "" : count(row.upstream_calls),
    row.shape ? "" : latency(row.upstream_errors * 2 > row.upstream_calls ? NaN : row.upstream_seconds / row.upstream_calls),
    reasons(row).map(([reason, number]) => `${reason} ${count(number)}`).join(", "),
  ];
  const headings = ["Route or path", "A second", "Requests", "Outcomes", "Hit ratio", "5xx", "Upstream calls", "Mean time", "Not stored"];
  show("routes", table(headings, busiest(rows).map(cells), $("filter").value ? "Nothing matches the filter." : "No requests yet."), leftOut(rows));
}

function gateBadge({ loaded, doubted, failed_loads, ids }) {
  if (!loaded) return badge("warn", "not loaded");
  if (doubted) return badge("bad", "in doubt");
  return failed_loads ? badge("warn", "source failing") : badge("good", ids ? counted(ids, "id", "ids") : "ready");
}

function databaseBadge({ up, lag_seconds }) {
  return up ? badge("good", `followed, ${latency(lag_seconds)} behind`) : badge("bad", `not followed for ${duration(lag_seconds)}`);
}

function upstreamBadge({ health, totals, waiting }) {
  const line = health.find(({ about }) => about === "upstream");
  if (line) return line.level === "error" ? badge("bad", "failing") : badge("warn", "some calls fail");
  if (waiting.overdue) return badge("warn", "slow");
  return totals.upstream_calls ? badge("good", "answering") : badge("quiet", "no answer yet");
}

function showHealth(now) {
  const { redis, database, fills, locks, open_breakers, routes, waiting } = now;
  const gates = routes.filter((route) => route.gate).slice(0, MAX_ROWS);
  show("health", table([], [
    ["API", upstreamBadge(now)],
    ["Redis", redis ? badge(redis.up ? "good" : "bad", redis.up ? "connected" : "out of reach") : badge("quiet", "off")],
    ...(redis?.unsent ? [["Invalidations not yet in Redis", badge("warn", count(redis.unsent))]] : []),
    ...(database ? [["Database", databaseBadge(database)]] : []),
    ...gates.map(({ route, gate }) => [["Gate of ", code(route)], gateBadge(gate)]),
    ["Breakers", open_breakers.length ? badge("bad", `${open_breakers.length} open`) : badge("good", "closed")],
    ["Requests waiting", element("span", waiting.overdue ? "warn" : "", count(waiting.requests))],
    ["Fills", element("span", fills.queued ? "warn" : "", `${fills.in_flight} of ${fills.max}, ${count(fills.queued)} queued`)],
    ["Write locks", `${count(locks.held)} held, ${count(locks.waiting)} waiting`],
  ]));
}

function showShadow(now) {
  const shadowed = new Set(now.routes.filter((route) => route.shadowed).map((route) => route.route));
  const all = rowsOf(now).filter((row) => row.shadow && shadowed.has(row.route));
  const rows = all.filter((row) => passesFilter(nameOf(row)));
  const share = (differed, compared, tone) => element("span", differed ? tone : "", `${count(differed)} of ${count(compared)}`);
  const cells = (row) => {
    const { requests, hit_ratio, compared, differed, compared_for_another_caller, differed_for_another_caller } = row.shadow;
    return [
      nameCell(row)[0],
      count(requests),
      percent(hit_ratio),
      share(differed - differed_for_another_caller, compared - compared_for_another_caller, "warn"),
      share(differed_for_another_caller, compared_for_another_caller, "bad"),
    ];
  };
  const headings = ["Route or path", "Requests", "Predicted hit ratio", "Differed for the same caller", "Differed for another caller"];
  $("shadow-card").hidden = !all.length;
  show("shadow", table(headings, busiest(rows).map(cells), "Nothing matches the filter."), leftOut(rows));
}

/** The file holds still while it is being copied. */
function showSuggestions({ suggested_file }) {
  $("suggestions-card").hidden = !suggested_file;
  $("paused").hidden = !isSelected($("suggestions"));
  if ($("paused").hidden) show("suggestions", suggested_file ?? "");
}

function showAdvice(now) {
  const all = rowsOf(now).flatMap((row) => row.advice.map((text) => [nameOf(row), text]));
  const lines = all.filter((line) => passesFilter(...line)).map(([name, text]) => element("p", "", code(name), text));
  show("advice", ...(lines.length ? lines : [note(all.length ? "Nothing matches the filter." : whyNoAdvice(now))]));
}

function whyNoAdvice({ health, totals }) {
  if (health.length) return "See the lines at the top of the page first.";
  if (!totals.requests) return "No requests yet.";
  if (Object.keys(totals.not_stored).length) return "Some answers were not stored, but no cause that a setting can change has recurred.";
  return "Nothing has kept an answer out of the cache.";
}

function showHotKeys({ hot_keys }) {
  const rows = hot_keys.slice(0, HOT_ROWS).map((key) => [code(readable(key.path)), count(key.hits)]);
  show("hot", table(["Path", "Recent hits, estimated"], rows, "No path stands out."));
}

