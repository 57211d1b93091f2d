// The stacked chart of traffic, and its legend. The pointer or the arrow keys pick a second for the legend.

import { byId, count, element } from "./common.js";

const SERIES = ["admitted", "degraded", "refused"];
const MARGIN = { left: 44, right: 8, top: 8, bottom: 22 };
/** The legend shows the mean of this many seconds, unless one is picked. */
const MEAN_OF = 5;

const chart = byId("chart");
let points = [];
let picked = null;

function shape(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => made.setAttribute(key, value));
  made.append(...children);
  return made;
}

/** A round number, of which four reach `most`. */
function gridStep(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most / 4, 1)));
  return power * [1, 2, 3, 5, 10].find((factor) => 4 * factor * power >= most);
}

const clock = (second) => new Date(second * 1000).toLocaleTimeString("en-GB");
const upTo = (point, layers) => SERIES.slice(0, layers).reduce((sum, name) => sum + point[name], 0);

function draw() {
  const { clientWidth: width, clientHeight: height } = chart;
  if (!width || points.length < 2) return;
  const step = gridStep(Math.max(...points.map((point) => upTo(point, SERIES.length))));
  const x = (index) => MARGIN.left + (index / (points.length - 1)) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => height - MARGIN.bottom - (value / (4 * step)) * (height - MARGIN.top - MARGIN.bottom);
  const label = (text, x, y, anchor) => shape("text", { x, y, "text-anchor": anchor }, text);

  const grid = [0, 1, 2, 3, 4].flatMap((line) => [
    shape("line", { x1: x(0), x2: x(points.length - 1), y1: y(line * step), y2: y(line * step) }),
    label((line * step).toLocaleString("en-US", { notation: "compact" }), MARGIN.left - 8, y(line * step) + 4, "end"),
  ]);
  const every = width < 600 ? 60 : 30;
  const times = points.flatMap(({ second }, index) =>
    second % every === 0 && x(index) < width - 30 ? [label(clock(second), x(index), height - 4, "middle")] : []);
  const edge = (layers) => points.map((point, index) => `${x(index)},${y(upTo(point, layers))}`);
  const areas = SERIES.map((name, layer) =>
    shape("polygon", { class: name, points: [...edge(layer + 1), ...edge(layer).reverse()].join(" ") }));
  const cursor = picked === null ? [] : [
    shape("line", { class: "cursor", x1: x(picked), x2: x(picked), y1: y(0), y2: y(4 * step) }),
    label(clock(points[picked].second), x(picked) + (picked > points.length / 2 ? -6 : 6), 20, picked > points.length / 2 ? "end" : "start"),
  ];
  const idle = points.some((point) => upTo(point, SERIES.length)) ? [] : [label("No requests yet", width / 2, y(2.4 * step), "middle")];
  chart.replaceChildren(shape("svg", { width, height }, ...grid, ...times, ...areas, ...cursor, ...idle));

  const shown = picked === null ? points.slice(-MEAN_OF) : [points[picked]];
  const rate = (name) => count(shown.reduce((sum, point) => sum + point[name], 0) / shown.length);
  byId("rates").replaceChildren(...SERIES.map((name) => element(`div.${name}`, element("dt", name), element("dd", rate(name)))));
  chart.ariaLabel = `Requests in the last two minutes. A second: ${SERIES.map((name) => `${rate(name)} ${name}`).join(", ")}`;
}

function pick(index) {
  picked = index === null ? null : Math.max(0, Math.min(points.length - 1, Math.round(index)));
  draw();
}

chart.onpointermove = ({ clientX }) => {
  const { left, width } = chart.getBoundingClientRect();
  pick(((clientX - left - MARGIN.left) / (width - MARGIN.left - MARGIN.right)) * (points.length - 1));
};
chart.onpointerleave = chart.onblur = () => pick(null);
chart.onkeydown = ({ key }) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (move) pick((picked ?? points.length) + move);
};
new ResizeObserver(draw).observe(chart);

export function showTraffic(traffic) {
  points = traffic;
  draw();
}
