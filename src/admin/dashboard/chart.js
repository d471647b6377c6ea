// A line chart.

function svgNode(tag, attributes, text = "") {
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
    parts.push(svgNode("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    parts.push(svgNode("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, count(value)));
  }
  for (const [ago, anchor] of [[span, "start"], [span / 2, "middle"], [0, "end"]]) {
    parts.push(svgNode("text", { x: x(ago), y: bottom + 18, "text-anchor": anchor }, ago ? `${duration(ago)} ago` : "now"));
  }
  for (const name of points.length ? series : []) {
    const line = points.map((point) => `${x(point.ago)},${y(point[name])}`).join(" ");
    parts.push(svgNode("polygon", { class: name, points: `${x(points[0].ago)},${bottom} ${line} ${right},${bottom}` }));
    parts.push(svgNode("polyline", { class: name, points: line }));
  }
  svg.replaceChildren(...parts);
}

