// The calls to the admin listener, and the forms that make them.

const CALL_TIMEOUT_MILLIS = 10000;

/** An error has a `status` if seawall answered. */
async function call(path, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(CALL_TIMEOUT_MILLIS) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.detail), { status: response.status });
  return body;
}

function complaint(error, ifUnanswered) {
  return error.status ? element("span", "bad", error.message) : element("span", "bad unanswered", ifUnanswered);
}

/** Once seawall answers again, a form must not go on saying that it does not. */
function withdrawComplaints() {
  for (const old of document.querySelectorAll(".unanswered")) {
    old.replaceWith(element("span", "warn", "seawall is back. Send this again."));
  }
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

function describeEntry({ state, status, bytes: size, age_seconds, ttl_seconds }) {
  const left = state === "fresh" ? `, ${duration(ttl_seconds)} left` : "";
  return `${state}: status ${status}, ${bytes(size)}, ${duration(age_seconds)} old${left}`;
}

function describe(found) {
  const { decision, summary, route, key, not_in_key, shared_by, gate, database, depends_on, entry, reason, fix, advice } = found;
  return {
    Decision: [badge(decision === "hit" ? "good" : "quiet", decision), ` ${summary}`],
    Route: route ? code(route) : "none",
    Key: key.length && code(key.map(({ name, value }) => `${name}: ${readable(value)}`).join("\n")),
    "Not in the key": not_in_key.join(", "),
    Sharing: shared_by?.summary,
    GraphQL: found.graphql.join("\n"),
    Gate: gate?.summary,
    Database: database?.summary,
    "Depends on": depends_on.join(", "),
    Entry: entry && describeEntry(entry),
    Reason: reason,
    Fix: fix,
    Advice: advice.filter((text) => !text.endsWith(fix)).join("\n"),
  };
}

async function explain() {
  const headers = $("headers").value.split("\n").filter((line) => line.trim());
  const query = new URLSearchParams([["url", $("url").value], ...headers.map((line) => ["header", line])]);
  const failed = (error) => ({ Error: complaint(error, "seawall did not answer.") });
  const rows = Object.entries(await call(`explain?${query}`).then(describe, failed)).filter(([, value]) => value);
  $("explanation").replaceChildren(...rows.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", ...[value].flat())]));
}

/** The root is a prefix of every path, however it is spelled. */
function purgesEverything(kind, what) {
  if (kind !== "prefixes") return kind === "all";
  const url = `${what.startsWith("/") ? "http://host" : ""}${what}`;
  return /^[/*]*$/.test(URL.parse(url)?.pathname.replace(/%2f|;[^/]*/gi, "/") ?? what);
}

async function purge() {
  const [kind, what] = [$("kind").value, $("what").value.trim()];
  const isEverything = purgesEverything(kind, what);
  if (isEverything && !confirm("Purge everything? Every next read goes to the upstream.")) return;
  const body = JSON.stringify({ [kind]: kind === "all" || [what], soft: $("soft").checked });
  const purged = `Purged ${isEverything ? "everything" : what}`;
  const done = ({ fleet }) => {
    if (fleet !== false) return element("span", "good", `${purged}.`);
    return element("span", "warn", `Only this instance so far. ${purged} here; the others follow once Redis is in reach.`);
  };
  const failed = (error) => complaint(error, "seawall did not answer, so the purge may not have happened.");
  $("purged").replaceChildren(await call("purge", { method: "POST", body }).then(done, failed));
  $("explanation").replaceChildren();
}

onSubmit("explain", explain);
onSubmit("purge", purge);
$("kind").addEventListener("change", ({ target }) => {
  $("what").disabled = target.value === "all";
  $("what").placeholder = { paths: "/shops/7", prefixes: "/shops", tags: "shop:7", all: "" }[target.value];
});

