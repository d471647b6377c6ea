// Polls /stats. Whatever comes from seawall is put in the page as text, never as markup.

const POLL_MILLIS = 1000;
const CHARTED_POLLS = 300;
const RECENT_POLLS = 10;
const MAX_ROWS = 50;
const GROUPS = {
  cached: ["hit", "stale", "redis", "collapsed", "covered"],
  fetched: ["miss"],
  forwarded: ["uncached", "pass", "write", "shadow", "abandoned"],
  refused: ["gate", "limit", "breaker", "overload", "lock", "refused"],
};
const HITS = ["hit", "stale", "redis"];
const LOOKUPS = [...GROUPS.cached, "miss", "uncached"];

const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");
const sum = (outcomes, names) => names.reduce((total, name) => total + (outcomes?.[name] ?? 0), 0);
/** The last polls, whole, and the totals of many more. */
let recent = [];
let totals = [];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}
const code = (text) => element("code", "", text);
const badge = (tone, text) => element("span", `badge ${tone}`, text);
const note = (text) => element("p", "quiet", text);

function table(headings, rows, whenEmpty) {
  if (!rows.length) return note(whenEmpty);
  const row = (tag) => (cells) => element("tr", "", ...cells.map((cell) => element(tag, "", ...[cell].flat())));
  return element("table", "", ...(headings.length ? [row("th")(headings)] : []), ...rows.map(row("td")));
}

/** Leaves alone what has not changed, and what is being selected to be copied. */
function show(id, ...nodes) {
  const [target, selection] = [$(id), getSelection()];
  const fresh = target.cloneNode();
  fresh.append(...nodes);
  const isSelected = !selection.isCollapsed && target.contains(selection.anchorNode);
  if (!isSelected && !target.isEqualNode(fresh)) target.replaceChildren(...fresh.childNodes);
}

async function call(path, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(10000) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.detail), { status: response.status });
  return body;
}

function showTiles(before, now) {
  const seconds = now.uptime_seconds - before.uptime_seconds;
  const gain = (read) => read(now.totals) - read(before.totals);
  const rate = (name) => (seconds ? count(gain((totals) => totals[name]) / seconds) : "–");
  const ratio = (read) => gain((it) => sum(read(it), HITS)) / gain((it) => sum(read(it), LOOKUPS));
  const [real, predicted] = [ratio((it) => it.outcomes), ratio((it) => it.shadow?.outcomes)];
  const calls = gain((it) => it.upstream_calls);
  const tile = (name, value, more) => element("div", "card", note(name), element("strong", "", value), note(more));
  show(
    "tiles",
    tile("Requests a second", rate("requests"), `${count(now.totals.requests)} so far`),
    tile("Upstream calls a second", rate("upstream_calls"), `${count(now.totals.saved)} saved so far`),
    now.totals.hit_ratio === null && now.totals.shadow
      ? tile("Predicted hit ratio", percent(predicted), `${percent(now.totals.shadow.hit_ratio)} so far`)
      : tile("Hit ratio", percent(real), `${percent(now.totals.hit_ratio)} so far`),
    tile("Mean upstream time", millis(gain((it) => it.upstream_seconds) / calls),
      calls ? `${percent(gain((it) => it.upstream_errors) / calls)} of calls fail` : "no recent calls"),
    tile("Cache memory", bytes(now.memory.bytes), `of ${bytes(now.memory.limit)}, ${count(now.memory.entries)} entries`),
  );
}

function showTraffic() {
  const points = totals.slice(1).map((now, index) => {
    const before = totals[index];
    const rate = (name) => (now[name] - before[name]) / (now.at - before.at);
    return { ago: totals.at(-1).at - now.at, requests: rate("requests"), upstream: rate("upstream_calls") };
  });
  drawChart($("traffic"), points, ["requests", "upstream"]);
}

function outcomeBar(route) {
  const bar = element("div", "bar");
  bar.title = Object.entries(route.outcomes).map(([name, number]) => `${name} ${count(number)}`).join(", ");
  for (const [group, names] of Object.entries(GROUPS)) {
    bar.appendChild(element("span", group)).style.width = `${(100 * sum(route.outcomes, names)) / (route.requests || 1)}%`;
  }
  return bar;
}

function showRoutes(before, now) {
  const earlier = new Map(before.routes.map((route) => [route.route, route.requests]));
  const seconds = now.uptime_seconds - before.uptime_seconds;
  const routes = now.routes.filter((route) => route.route.includes($("filter").value));
  const rows = routes.slice(0, MAX_ROWS).map((route) => [
    [code(route.route), route.shadowed ? badge("quiet", "shadow") : "", route.breaker_open ? badge("bad", "breaker open") : ""],
    seconds ? count((route.requests - (earlier.get(route.route) ?? 0)) / seconds) : "–",
    count(route.requests),
    outcomeBar(route),
    percent(route.hit_ratio),
    count(route.upstream_calls),
    element("span", route.upstream_errors ? "bad" : "quiet", count(route.upstream_errors)),
    millis(route.upstream_seconds / route.upstream_calls),
    Object.entries(route.not_stored).sort((a, b) => b[1] - a[1])[0]?.[0] ?? "",
  ]);
  const headings = ["Route", "A second", "Requests", "Outcomes", "Hit ratio", "Upstream calls", "Failed", "Mean time", "Not stored"];
  const more = routes.length > MAX_ROWS ? note(`${routes.length - MAX_ROWS} quieter routes are left out.`) : "";
  show("routes", table(headings, rows, "No route matches."), more);
}

function databaseBadge({ up, lag_seconds }) {
  if (up) return badge("good", `followed, ${Math.round(lag_seconds * 1000)} ms behind`);
  return badge("bad", `not followed for ${Math.round(lag_seconds)} s`);
}

function showHealth({ redis, database, fills, locks, open_breakers, routes, reload_failed }) {
  const gateBadge = ({ loaded, doubted, failed_loads, ids }) => {
    if (!loaded) return badge("warn", "not loaded");
    if (doubted) return badge("bad", "in doubt");
    return failed_loads ? badge("warn", "source failing") : badge("good", ids ? `${count(ids)} ids` : "ready");
  };
  const gates = routes.filter((route) => route.gate).slice(0, MAX_ROWS);
  show("health", table([], [
    ["Redis", redis ? badge(redis.up ? "good" : "bad", redis.up ? "connected" : "out of reach") : badge("quiet", "off")],
    ...(redis?.unsent ? [["Invalidations not yet in Redis", badge("warn", count(redis.unsent))]] : []),
    ...(database ? [["Database", databaseBadge(database)]] : []),
    ...(reload_failed ? [["The file", badge("bad", "not reloaded: see the log")]] : []),
    ...gates.map(({ route, gate }) => [["Gate of ", code(route)], gateBadge(gate)]),
    ["Breakers", open_breakers.length ? badge("bad", `${open_breakers.length} open`) : badge("good", "closed")],
    ["Fills in flight", `${fills.in_flight} of ${fills.max}`],
    ["Fills queued", element("span", fills.queued ? "warn" : "", count(fills.queued))],
    ["Write locks", `${count(locks.held)} held, ${count(locks.waiting)} waiting`],
  ]));
}

function showShadow({ routes, suggestions }) {
  const share = (differed, compared, tone) => element("span", differed ? tone : "", `${count(differed)} of ${count(compared)}`);
  const rows = routes.filter((route) => route.shadowed && route.shadow).slice(0, MAX_ROWS).map(({ route, shadow }) => {
    const [differed, compared] = [shadow.differed_for_another_caller, shadow.compared_for_another_caller];
    return [
      code(route),
      count(shadow.requests),
      percent(shadow.hit_ratio),
      share(shadow.differed - differed, shadow.compared - compared, "warn"),
      share(differed, compared, "bad"),
    ];
  });
  $("shadow-card").hidden = !rows.length;
  show("shadow", table(["Route", "Requests", "Predicted hit ratio", "Differed for the same caller", "Differed for another caller"], rows, ""));
  $("suggestions-card").hidden = !suggestions.length;
  show("suggestions", suggestions.map((suggestion) => suggestion.toml).join("\n"));
}

/** Beside seawall's own advice, what has kept a tenth of a route's recent requests out of the cache. */
function showAdvice(before, now) {
  const earlier = new Map(before.routes.map((route) => [route.route, route]));
  const lines = now.routes.flatMap(({ route, advice, requests, not_stored }) => {
    const was = earlier.get(route);
    const frequent = Object.entries(not_stored).flatMap(([reason, number]) => {
      const share = (number - (was?.not_stored[reason] ?? 0)) / (requests - (was?.requests ?? 0));
      const fix = now.fixes[reason];
      const isNews = fix && share >= 0.1 && !advice.some((text) => text.includes(fix));
      return isNews ? [`${percent(share)} of requests are not stored (${reason}): ${fix}`] : [];
    });
    return [...advice, ...frequent].map((text) => element("p", "", code(route), text));
  });
  show("advice", ...(lines.length ? lines.slice(0, MAX_ROWS) : [note("Nothing keeps a route from caching.")]));
}

function render() {
  const [before, now] = [recent[0], recent.at(-1)];
  show("about", `${now.version}, up for ${duration(now.uptime_seconds)}`);
  showTiles(before, now);
  showTraffic();
  showHealth(now);
  showRoutes(before, now);
  showShadow(now);
  showAdvice(before, now);
  const hot = now.hot_keys.slice(0, 6).map((key) => [code(key.path), count(key.hits)]);
  show("hot", table(["Path", "Recent hits"], hot, "No key stands out."));
}

function setConnection(tone, text) {
  $("connection").className = `badge ${tone}`;
  $("connection").textContent = text;
  main.classList.toggle("outdated", tone !== "good");
}

async function poll() {
  try {
    const stats = await call("stats");
    const hasRestarted = stats.uptime_seconds <= totals.at(-1)?.at || stats.totals.requests < totals.at(-1)?.requests;
    if (hasRestarted) [recent, totals] = [[], []];
    recent = [...recent.slice(-RECENT_POLLS), stats];
    totals = [...totals.slice(-CHARTED_POLLS), { at: stats.uptime_seconds, ...stats.totals }];
    [main.hidden, $("login").hidden] = [false, true];
    setConnection("good", "live");
    render();
  } catch (error) {
    if (error.status === 401) return askForToken(sessionStorage.getItem("token") ? "That token was refused." : "");
    setConnection("bad", error.status ? error.message : "seawall does not answer");
  }
  setTimeout(poll, POLL_MILLIS);
}

function askForToken(complaint) {
  sessionStorage.removeItem("token");
  [main.hidden, $("login").hidden] = [true, false];
  if (complaint) $("login-note").replaceChildren(element("span", "bad", complaint));
  setConnection("warn", "token needed");
  $("token").focus();
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("login", () => {
  sessionStorage.setItem("token", $("token").value.trim());
  [$("token").value, $("login").hidden] = ["", true];
  poll();
});

onSubmit("explain", async () => {
  const headers = $("headers").value.split("\n").filter((line) => line.trim());
  const query = new URLSearchParams([["url", $("url").value], ...headers.map((line) => ["header", line])]);
  const describe = ({ decision, summary, route, key, not_in_key, gate, entry, reason, fix, advice }) => ({
    Decision: [badge(decision === "hit" ? "good" : "quiet", decision), ` ${summary}`],
    Route: route ? code(route) : "none",
    Key: key.length && code(key.map(({ name, value }) => `${name}: ${value}`).join("\n")),
    "Not in the key": not_in_key.join(", "),
    Gate: gate?.summary,
    Entry: entry && `${entry.state}: status ${entry.status}, ${bytes(entry.bytes)}, ${duration(entry.age_seconds)} old` +
      (entry.state === "fresh" ? `, ${duration(entry.ttl_seconds)} left` : ""),
    Reason: reason,
    Fix: fix,
    Advice: advice.filter((text) => !text.endsWith(fix)).join("\n"),
  });
  const rows = await call(`explain?${query}`).then(describe, (error) => ({ Error: element("span", "bad", error.message) }));
  const filled = Object.entries(rows).filter(([, value]) => value);
  $("explanation").replaceChildren(...filled.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", ...[value].flat())]));
});

onSubmit("purge", async () => {
  const [kind, what] = [$("kind").value, $("what").value.trim()];
  if (kind === "all" && !confirm("Purge everything? Every next read goes to the upstream.")) return;
  const body = JSON.stringify({ [kind]: kind === "all" || [what], soft: $("soft").checked });
  const done = () => element("span", "good", `Purged ${kind === "all" ? "everything" : what}.`);
  $("purged").replaceChildren(await call("purge", { method: "POST", body }).then(done, (error) => element("span", "bad", error.message)));
});

$("kind").addEventListener("change", ({ target }) => {
  $("what").disabled = target.value === "all";
  $("what").placeholder = { paths: "/shops/7", prefixes: "/shops", tags: "shop:7", all: "" }[target.value];
});
$("select").addEventListener("click", () => getSelection().selectAllChildren($("suggestions")));
$("filter").addEventListener("input", render);
addEventListener("resize", showTraffic);
poll();
