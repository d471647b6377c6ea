// Polls /stats, and says how old the figures are.

const POLL_MILLIS = 1000;
const CHARTED_POLLS = 300;
/** The tiles cover ten seconds, and a poll takes a little over one. */
const RECENT_SECONDS = 10.5;
const LIVE_MILLIS = 3000;

const main = document.querySelector("main");
/** The last polls, whole, and the totals of many more. */
let recent = [];
let totals = [];
let lastAnswerAt;
/** Why the last poll failed, if it did. */
let trouble = "";

function record(stats) {
  if (stats.process !== recent.at(-1)?.process) [recent, totals] = [[], []];
  recent = [...recent.filter((old) => stats.uptime_seconds - old.uptime_seconds <= RECENT_SECONDS), stats];
  totals = [...totals.slice(-CHARTED_POLLS), { at: stats.uptime_seconds, ...stats.totals }];
  [lastAnswerAt, trouble] = [Date.now(), ""];
}

function render() {
  const [before, now] = [recent[0], recent.at(-1)];
  show("about", `${now.version}, up for ${duration(now.uptime_seconds)}`);
  showAlerts(now);
  showWelcome(now);
  showTiles(before, now);
  showTraffic(totals);
  showHealth(now);
  showRoutes(before, now);
  showShadow(now);
  showSuggestions(now);
  showAdvice(now);
  showHotKeys(now);
}

/** It also runs by the clock, since a poll of a frozen process neither succeeds nor fails. */
function showConnection() {
  const [now, silence] = [recent.at(-1), Date.now() - lastAnswerAt];
  const isOld = Boolean(trouble) || silence > LIVE_MILLIS;
  const set = (tone, text) => Object.assign($("connection"), { className: `badge ${tone}`, textContent: text });
  main.classList.toggle("outdated", isOld);
  $("outdated").hidden = !isOld || main.hidden;
  show("outdated", `The figures below are ${duration(silence / 1000 || 0)} old.`);
  if (!$("login").hidden) set("warn", "token needed");
  else if (isOld) set("bad", trouble || "seawall does not answer");
  else if (now?.draining) set("warn", "draining");
  else if (now?.health.length) set(now.health[0].level === "error" ? "bad" : "warn", "needs attention");
  else if (now) set("good", "live");
}

async function poll() {
  try {
    record(await call("stats"));
    [main.hidden, $("login").hidden] = [false, true];
    withdrawComplaints();
    render();
  } catch (error) {
    if (error.status === 401) return askForToken();
    trouble = error.status ? error.message : "seawall does not answer";
  }
  showConnection();
  setTimeout(poll, POLL_MILLIS);
}

function askForToken() {
  if (sessionStorage.getItem("token")) $("login-note").replaceChildren(element("span", "bad", "That token was refused."));
  sessionStorage.removeItem("token");
  [main.hidden, $("login").hidden] = [true, false];
  showConnection();
  $("token").focus();
}

onSubmit("login", () => {
  sessionStorage.setItem("token", $("token").value.trim());
  [$("token").value, $("login").hidden] = ["", true];
  poll();
});
$("select").addEventListener("click", () => getSelection().selectAllChildren($("suggestions")));
$("filter").addEventListener("input", render);
addEventListener("resize", () => showTraffic(totals));
setInterval(showConnection, POLL_MILLIS / 2);
poll();
