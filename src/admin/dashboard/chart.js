// Numbers for people, and a line chart.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const count = (number) => compact.format(number < 10 ? Math.round(number * 10) / 10 : Math.round(number));
// Rounded down, so that 100% means all.
const percent = (share) => (Number.isFinite(share) ? `${Math.floor(share * 1000 + 1e-6) / 10}%` : "–");
const millis = (seconds) => (Number.isFinite(seconds) ? `${count(seconds * 1000)} ms` : "–");

function inLargestUnit(amount, units) {
  const [name, size] = Object.entries(units).findLast(([, size]) => amount >= size || size === 1);
  return `${+(amount / size).toFixed(size > 1 && amount < size * 10 ? 1 : 0)} ${name}`;
}
const bytes = (amount) => inLargestUnit(amount, { B: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30 });
const duration = (seconds) => inLargestUnit(seconds, { s: 1, min: 60, h: 3600, days: 86400 });

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

/** Each point has `ago`, in seconds, and a value for each of `series`. The oldest comes first. */
function drawChart(svg, points, series) {
  const [left, right, top, bottom] = [44, svg.clientWidth - 2, 8, svg.clientHeight - 22];
  const span = [20, 60, 120, 300].find((span) => span >= (points[0]?.ago ?? 0)) ?? 300;
  points = points.filter((point) => point.ago <= span);
  const highest = Math.max(4, ...points.flatMap((point) => series.map((name) => point[name])));
  const unit = 10 ** Math.floor(Math.log10(highest / 4));
  const step = [1, 2, 5, 10].map((factor) => factor * unit).find((step) => step * 4 >= highest);
  const steps = Math.ceil(highest / step);
  const x = (ago) => right - (ago / span) * (right - left);
  const y = (value) => bottom - (value / (step * steps)) * (bottom - top);

  const parts = [];
  for (let value = 0; value <= step * steps; value += step) {
    parts.push(shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    parts.push(shape("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, count(value)));
  }
  for (const [ago, anchor] of [[span, "start"], [span / 2, "middle"], [0, "end"]]) {
    parts.push(shape("text", { x: x(ago), y: bottom + 18, "text-anchor": anchor }, ago ? `${duration(ago)} ago` : "now"));
  }
  for (const name of points.length ? series : []) {
    const line = points.map((point) => `${x(point.ago)},${y(point[name])}`).join(" ");
    parts.push(shape("polygon", { class: name, points: `${x(points[0].ago)},${bottom} ${line} ${right},${bottom}` }));
    parts.push(shape("polyline", { class: name, points: line }));
  }
  svg.replaceChildren(...parts);
}

