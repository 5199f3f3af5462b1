"use strict";
// Text from result files enters the page through text nodes only.
const { runs, series, renamed } = JSON.parse(document.getElementById("data").textContent);
for (const one of series) one.key = [one.name, one.setting, one.unit].join("|"); // As `Series.key`.
const [filter, setting, kind, sort, list, count, more, clear] =
  ["filter", "setting", "kind", "sort", "list", "count", "more", "clear"].map((id) => document.getElementById(id));
const CONTROLS = [filter, setting, kind, sort];
const PAGE = 40;
const SCALES = new Map([
  ["seconds", [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]]],
  ["bytes", [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]],
]);
const ORDERS = {
  worst: (a, b) => !!b.problem - !!a.problem || b.worsening - a.worsening,
  best: (a, b) => !!a.problem - !!b.problem || a.worsening - b.worsening,
  name: () => 0,
  value: (a, b) => a.unit.localeCompare(b.unit) || (b.value ?? -Infinity) - (a.value ?? -Infinity) || 0,
};
let opened = new Set(), limit = PAGE;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

function quantity(value, unit) {
  const scales = SCALES.get(unit) ?? [[1, unit === "unit" ? "" : unit]];
  const [size, name] = scales.find(([size]) => Math.abs(value) >= size) ?? scales.at(-1);
  return value === 0 ? "0" : `${Number((value / size).toPrecision(3))} ${name}`.trim();
}

function runName(points, at) {
  const [commit, date] = runs[points.run[at]];
  return commit.slice(0, 8) || date;
}

// From zero, so that noise looks as small as it is. A few wild results are drawn at the edge.
function range(points) {
  const values = points.value.filter((x) => x !== null).sort((a, b) => a - b);
  const usual = values[Math.ceil(0.98 * (values.length - 1))] ?? 1;
  const highs = values.length < 50 ? points.high : [];
  const top = Math.max(usual, 0, ...highs, ...points.levels.map((level) => level[2]));
  const bottom = Math.min(0, values[0] ?? 0);
  return [bottom, top > bottom ? top + 0.1 * (top - bottom) : 1];
}

function plot(points, width, height, [left, right, top, bottom]) {
  const svg = shape("svg", { viewBox: `0 0 ${width} ${height}` });
  const size = points.value.length, [least, most] = range(points);
  const x = (at) => (left + ((at + 0.5) / size) * (width - left - right)).toFixed(1);
  const y = (value) =>
    (top + (1 - (Math.min(value, most) - least) / (most - least)) * (height - top - bottom)).toFixed(1);
  const draw = (name, parts) => svg.appendChild(shape("path", { class: name, d: [...new Set(parts)].join("") }));
  const upright = (at) => `M${x(at)} ${top}V${height - bottom}`;
  const marks = () => {
    draw(size < 60 ? "dots few" : "dots", points.value.map((v, at) => (v === null ? "" : `M${x(at)} ${y(v)}h0`)));
    if (size > 2) draw("level", points.levels.map(([from, to, v]) => `M${x(from)} ${y(v)}H${x(to)}`));
    draw("level", points.shifts.map(({ from, to, ramp }) => (ramp ? `M${x(from)} ${y(ramp[0])}L${x(to)} ${y(ramp[1])}` : "")));
    draw("failures", points.failed.map((at) => `M${x(at)} ${height - bottom - 1}v-4`));
  };
  return { svg, x, y, draw, upright, marks, least, most };
}

function sparkline(points) {
  const { svg, marks } = plot(points, 176, 32, [2, 2, 2, 2]);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  marks();
  return svg;
}

function chart(one, points, width) {
  const height = 230, left = 56, right = 8, size = points.value.length;
  const { svg, x, y, draw, upright, marks, least, most } = plot(points, width, height, [left, right, 8, 22]);
  svg.setAttribute("role", "img");
  svg.setAttribute("aria-label", `${one.name} over ${size} runs. The arrow keys move through them.`);
  svg.setAttribute("tabindex", 0);
  const axisUnit = SCALES.has(one.unit) ? one.unit : ""; // Another may be too long for the margin.
  const decade = 10 ** Math.floor(Math.log10((most - least) / 5));
  const step = decade * [1, 2, 5, 10].find((factor) => factor * decade * 5 >= most - least);
  for (let i = Math.ceil(least / step); i * step <= most; i++) {
    draw("grid", [`M${left} ${y(i * step)}H${width - right}`]);
    svg.append(shape("text", { x: left - 6, y: y(i * step), dy: 4, "text-anchor": "end" }, quantity(i * step, axisUnit)));
  }
  const labels = Math.min(size, Math.floor(width / 130));
  for (let i = 0; i < labels; i++) {
    const at = Math.floor(((i + 0.5) * size) / labels);
    const label = size <= labels ? runName(points, at) : runs[points.run[at]][1].slice(0, 10);
    svg.append(shape("text", { x: x(at), y: height - 6, "text-anchor": "middle" }, label));
  }
  const spread = (low, at) => (low === null || points.high[at] === null ? "" : `M${x(at)} ${y(low)}V${y(points.high[at])}`);
  draw("quartiles", points.low.map(spread));
  draw("edit", points.edits.map((at) => upright(at - 0.5)));
  draw("environment", points.changes.map(([at]) => `${upright(at - 0.5)}M${x(at - 0.5)} 8l-4 -7h8z`));
  for (const { from, to, sharp, tone } of points.shifts) {
    if (sharp) draw(`shift ${tone}`, [upright((from + to) / 2)]);
    else draw(`stretch ${tone}`, [`${upright(from)}H${x(to)}V8z`]);
  }
  marks();

  const cursor = draw("cursor", []), readout = element("p", "readout soft");
  readout.setAttribute("aria-live", "polite");
  let at;
  const point = (wanted) => {
    at = Math.max(0, Math.min(size - 1, wanted));
    const [commit, date, message] = runs[points.run[at]];
    const [value, low, high] = ["value", "low", "high"].map((name) => points[name][at]);
    const figure = value !== null ? quantity(value, one.unit) : points.failed.includes(at) ? "failed" : "no value";
    const quartiles = low !== null && high !== null && `quartiles ${quantity(low, one.unit)} to ${quantity(high, one.unit)}`;
    const changed = points.changes.find(([first]) => first === at)?.[1];
    readout.textContent = [figure, quartiles, commit, date, message, changed].filter(Boolean).join(" · ");
    cursor.setAttribute("d", upright(at));
  };
  svg.onpointermove = svg.onpointerdown = (event) => {
    const box = svg.getBoundingClientRect();
    point(Math.floor((((event.clientX - box.left) * width) / box.width - left) / (width - left - right) * size));
  };
  svg.onkeydown = (event) => {
    const wanted = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: size - 1 }[event.key];
    if (wanted === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    point(wanted);
  };
  point(size - 1);

  const shifts = points.shifts.map(({ from, to, sharp, tone, change, circumstances }) => {
    const [, date, message] = runs[points.run[to]];
    const commits = element("code", "", `${runName(points, from)}..${runName(points, to)}`);
    const blamed = sharp ? ` ${date.slice(0, 10)} ${message}`.trimEnd() : "";
    return element("li", "", element("b", tone, change), " in ", commits, blamed, circumstances);
  });
  const edits = points.edits.map((at) => element("li", "soft", `The benchmark itself changes at ${runName(points, at)}`));
  const changes = points.changes.map(([at, what]) => `▼ The environment changes at ${runName(points, at)}: ${what}`);
  if (changes.length > 5) changes.splice(0, changes.length - 4, `▼ The environment changes ${changes.length - 4} times earlier`);
  const notes = [...shifts, ...edits, ...changes.map((text) => element("li", "soft", text))];
  return element("div", "detail", svg, readout, element("ul", "", ...notes));
}

function row(one) {
  const points = JSON.parse(one.points);
  const about = [one.setting, one.higher && "higher is better", !one.current && "no longer run"];
  const name = element("span", "name", one.name, element("small", "", about.filter(Boolean).join(" · ")));
  if (one.problem) name.append(element("small", "fault", one.problem));
  const cells = [name, sparkline(points), element("span", "latest", one.latest), element("span", `change ${one.tone}`, one.change)];
  const made = element("details", "series", element("summary", "", ...cells));
  made.open = opened.has(one.key);
  // On the click, since the toggle event comes later, and also when the URL has opened the row.
  made.firstChild.onclick = () => {
    opened[made.open ? "delete" : "add"](one.key);
    writeUrl();
  };
  made.ontoggle = () => {
    made.querySelector(".detail")?.remove();
    if (made.open) made.append(chart(one, points, Math.max(made.clientWidth - 10, 260)));
  };
  return made;
}

function matching() {
  const words = filter.value.toLowerCase().split(/\s+/);
  const wanted = (one) =>
    words.every((word) => one.name.toLowerCase().includes(word)) &&
    (!setting.value || one.setting === setting.value) &&
    (!kind.value || one[kind.value]);
  return series.filter(wanted).sort(ORDERS[sort.value]);
}

// An open series is listed however far down it stands.
function drawList() {
  const found = matching();
  const listed = found.filter((one, at) => at < limit || opened.has(one.key));
  list.replaceChildren(...listed.map(row));
  more.hidden = listed.length === found.length;
  clear.hidden = found.length === series.length;
  const missing = [...opened].filter((key) => !series.some((one) => one.key === key));
  const notes = missing.map((key) => `The link names a series that this report does not have: ${key}`);
  count.textContent = [`${found.length} of ${series.length} series`, ...notes].join(". ");
}

// The view is kept after the #, which survives in a file: URL too: each control, and `open` for each open chart.
function writeUrl(typing = false) {
  const changed = CONTROLS.filter((control) => control.value !== initial(control));
  const view = new URLSearchParams([...changed.map((x) => [x.id, x.value]), ...[...opened].map((key) => ["open", key])]);
  // A word that is typed takes one step back, and not one for each letter.
  history[typing && history.state?.typing ? "replaceState" : "pushState"]({ typing }, "", `#${view}`);
}

function readUrl() {
  const view = new URLSearchParams(location.hash.slice(1));
  // A setting's name changes when a second host or patch version joins it.
  const names = new Map(Object.entries(renamed));
  const today = (key) => key.split("|").map((part, at) => (at && names.get(part)) || part).join("|");
  if (names.has(view.get("setting"))) view.set("setting", names.get(view.get("setting")));
  for (const control of CONTROLS) {
    control.value = view.get(control.id) ?? initial(control);
    if (control.selectedIndex < 0) control.value = initial(control);
  }
  opened = new Set(view.getAll("open").map(today));
  limit = PAGE;
  drawList();
}

function initial(control) {
  return control.options?.[0].value ?? "";
}

function change(typing) {
  const found = matching();
  opened = new Set(found.filter((one) => opened.has(one.key) || found.length === 1).map((one) => one.key));
  limit = PAGE;
  writeUrl(typing);
  drawList();
}

function reveal() {
  const first = list.querySelector("[open]");
  (first && first !== list.firstChild ? first : document.getElementById("all")).scrollIntoView();
  first?.firstChild.focus({ preventScroll: true });
}

for (const control of CONTROLS) control.oninput = () => change(control === filter);
clear.onclick = () => {
  filter.value = setting.value = kind.value = "";
  change(false);
  filter.focus();
};
more.onclick = () => {
  limit += PAGE;
  drawList();
  list.children[limit - PAGE].firstChild.focus();
};
// The browser follows a link to a series, which fires popstate. Going back and forward keeps its own scrolling.
addEventListener("click", (event) => event.target.matches(".lines a") && setTimeout(reveal));
addEventListener("popstate", readUrl);
readUrl();
if (location.hash) reveal();
