// Draws the tabs that page.py describes. Names and source lines are only ever set as text.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const colours = new Map(data.colours);
const details = document.getElementById("details");
const TEXT_COLOUR = "#1f2733", GRID = "#edf0f5", BLUE = "#3f88d4";
const MAX_LINKS = 200;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Plotly reads a subset of HTML in its labels.
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const createEntry = (label, ...content) => [createElement("dt", {}, label), createElement("dd", {}, ...content)];
const formatName = (node) => (node.label ? `${node.kernel}(${node.label})` : node.kernel);
const findMaximum = (values) => values.reduce((a, b) => Math.max(a, b), 0);

function createDot(kernel) {
  return createElement("span", { className: "dot", style: `background: ${colours.get(kernel)}` });
}

function formatDetail(label, value) {
  if (label === "source") return value.map((s) => `${s.file}:${s.line}\n${s.text}`).join("\n");
  if (Array.isArray(value)) return value.join(label === "calls" ? "\n" : "  ");
  if (typeof value === "number") return value.toLocaleString("en", { maximumFractionDigits: 4 });
  if (typeof value === "string") return value;
  return Object.entries(value).map(([name, number]) => `${name} = ${number}`).join(", ");
}

function showDetails(item, ...more) {
  const entries = Object.entries(item.details).flatMap(([k, v]) => createEntry(k, formatDetail(k, v)));
  details.replaceChildren(
    createElement("h2", {}, createDot(item.kernel), formatName(item)),
    createElement("dl", {}, ...entries, ...more),
  );
}

// Returns one Plotly trace for each kernel. A point's customdata is its index in `items`.
function buildKernelTraces(items, buildTrace) {
  return [...colours].flatMap(([kernel, colour]) => {
    const indices = items.flatMap((item, index) => (item.kernel === kernel ? [index] : []));
    const selected = indices.map((index) => items[index]);
    const hovertext = selected.map((item) => escapeHtml(formatName(item)));
    const common = { name: escapeHtml(kernel), customdata: indices, hovertext, hoverinfo: "text" };
    return selected.length ? [{ ...common, ...buildTrace(selected, colour, indices) }] : [];
  });
}

function drawPlot(panel, traces, layout) {
  const common = {
    font: { family: "system-ui, Helvetica, Arial, sans-serif", color: TEXT_COLOUR },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", itemsizing: "constant" },
    margin: { l: 24, r: 24, t: 56, b: 24 },
    dragmode: "pan",
    hovermode: "closest",
  };
  const config = {
    scrollZoom: true,
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["pan2d", "zoom2d", "resetScale2d", "toImage"]],
  };
  return Plotly.newPlot(panel, traces, { ...common, ...layout }, config);
}

async function drawTasks(panel, { nodes, highlighted, highlightLabel }) {
  const children = nodes.map(() => []);
  const edges = nodes.flatMap((node, child) => node.parents.map((parent) => [parent, child]));
  for (const [parent, child] of edges) children[parent].push(child);
  const depth = findMaximum(nodes.map((node) => node.x)), height = findMaximum(nodes.map((node) => node.y));

  function buildEdgeShape(pairs, color, width, opacity = 1) {
    const parts = pairs.map(([from, to]) => {
      const a = nodes[from], b = nodes[to], middle = b.x - 0.5;
      return `M${a.x},${a.y}H${b.x - 1}C${middle},${a.y} ${middle},${b.y} ${b.x},${b.y}`;
    });
    return { type: "path", path: parts.join(""), layer: "below", line: { color, width }, opacity };
  }

  // Node size and label visibility depend on the pixels available to each node.
  function getNodeStyle(columns, rows) {
    const columnWidth = panel.clientWidth / columns, rowHeight = panel.clientHeight / rows;
    const named = columnWidth > 70 && rowHeight > 36;
    return {
      size: Math.max(4, Math.min(22, columnWidth / 2.5, rowHeight * (named ? 0.3 : 0.85))),
      mode: named ? "markers+text" : "markers",
    };
  }

  const rows = Math.max(height + 2, 7);
  let { size, mode } = getNodeStyle(depth + 1.4, rows);
  const points = buildKernelTraces(nodes, (selected, color) => ({
    x: selected.map((node) => node.x),
    y: selected.map((node) => node.y),
    text: selected.map((node) => `<b>${escapeHtml(node.kernel)}</b><br>${escapeHtml(node.label)}`),
    textposition: "bottom center",
    textfont: { size: 10.5 },
    mode,
    marker: { color, size },
  }));
  const buildRingTrace = (indices, name, color) => ({
    name,
    x: indices.map((index) => nodes[index].x),
    y: indices.map((index) => nodes[index].y),
    mode: "markers",
    hoverinfo: "skip",
    showlegend: Boolean(name),
    marker: { symbol: "circle-open", color, size: size + 3, line: { width: 2 } },
  });
  const edgeOpacity = Math.min(0.8, Math.max(0.22, 13 / Math.sqrt(edges.length)));
  const shapes = [
    buildEdgeShape(edges, data.edge, nodes.length > data.maxLabelled ? 0.6 : 1.2, edgeOpacity),
    buildEdgeShape(highlighted.slice(1).map((index, before) => [highlighted[before], index]), data.highlight, 2),
  ];
  await drawPlot(panel, [...points, buildRingTrace(highlighted, highlightLabel, data.highlight), buildRingTrace([], "", TEXT_COLOUR)], {
    shapes,
    xaxis: { visible: false, range: [-0.7, depth + 0.7] },
    yaxis: { visible: false, range: [height / 2 + rows * 0.51, height / 2 - rows * 0.51] },
  });

  function createLinks(label, indices) {
    const buttons = indices.slice(0, MAX_LINKS).map((index) =>
      createElement("button", { onclick: () => selectNode(index) }, createDot(nodes[index].kernel), formatName(nodes[index])),
    );
    return createEntry(`${label} (${indices.length})`, ...buttons, indices.length > MAX_LINKS ? "…" : "");
  }

  function selectNode(index) {
    const node = nodes[index];
    showDetails(node, ...createLinks("parents", node.parents), ...createLinks("children", children[index]));
    const selected = buildEdgeShape(edges.filter((edge) => edge.includes(index)), TEXT_COLOUR, 1.6);
    const neighbours = buildRingTrace([index, ...node.parents, ...children[index]]);
    Plotly.update(panel, { x: [neighbours.x], y: [neighbours.y] }, { shapes: [...shapes, selected] }, [points.length + 1]);
  }

  panel.on("plotly_click", (event) => selectNode(event.points[0].customdata));
  panel.on("plotly_relayout", () => {
    const [left, right] = panel.layout.xaxis.range, [bottom, top] = panel.layout.yaxis.range;
    const style = getNodeStyle(Math.abs(right - left), Math.abs(bottom - top));
    if (style.mode === mode && Math.abs(style.size - size) < 0.5) return;
    ({ size, mode } = style);
    const listByTrace = (ofPoints, ofRings) => [...points.map(() => ofPoints), ofRings, ofRings];
    Plotly.restyle(panel, { "marker.size": listByTrace(size, size + 3), mode: listByTrace(mode, "markers") });
  });
}

async function drawTimeline(panel, { rows, bars }) {
  const traces = buildKernelTraces(bars, (selected, color) => ({
    type: "bar",
    orientation: "h",
    base: selected.map((bar) => bar.start),
    x: selected.map((bar) => bar.stop - bar.start),
    y: selected.map((bar) => bar.row),
    width: 0.8,
    marker: { color, line: { color: "white", width: bars.length < 300 * rows.length ? 0.5 : 0 } },
  }));
  const named = [...rows.keys()].filter((row) => row % Math.ceil(rows.length / 32) === 0);
  const used = Math.min(1, (100 + 70 * rows.length) / panel.clientHeight);
  await drawPlot(panel, traces, {
    barmode: "overlay",
    margin: { l: 24, r: 24, t: 56, b: 64 },
    showlegend: true,
    xaxis: { title: { text: "seconds" }, gridcolor: GRID, showgrid: true, automargin: true, rangemode: "tozero" },
    yaxis: {
      tickvals: named,
      ticktext: named.map((row) => escapeHtml(rows[row])),
      range: [rows.length - 0.4, -0.6],
      domain: [1 - used, 1],
      automargin: true,
      ticklabelstandoff: 6,
      fixedrange: rows.length <= 32,
    },
  });
  panel.on("plotly_click", (event) => {
    const bar = bars[event.points[0].customdata];
    const when = `${bar.start.toFixed(4)} s to ${bar.stop.toFixed(4)} s on ${rows[bar.row]}`;
    showDetails(bar, ...createEntry("ran from", when));
  });
}

function drawCurve(panel, { labels, points, logarithmic, level }) {
  const x = points.map((point) => point[0]), y = points.map((point) => point[1]);
  const buildAxis = (text) => ({ title: { text }, type: logarithmic ? "log" : "linear", gridcolor: GRID, automargin: true });
  const curve = logarithmic
    ? { mode: "lines+markers", line: { color: BLUE } }
    : { mode: "lines", fill: "tozeroy", line: { color: BLUE, shape: "hv", width: 1 } };
  const [height, name] = level;
  const guide = { x: [x[0], x.at(-1)], y: [height, height], mode: "lines", line: { color: data.highlight, dash: "dash" } };
  return drawPlot(panel, [{ x, y, name: labels[1], ...curve }, { name, ...guide }], {
    margin: { l: 80, r: 24, t: 56, b: 64 },
    xaxis: buildAxis(labels[0]),
    yaxis: buildAxis(labels[1]),
  });
}

async function drawProgram(panel, { svg, ssa }) {
  const drawing = new DOMParser().parseFromString(svg, "image/svg+xml").documentElement;
  panel.append(drawing, createElement("pre", {}, ssa));
}

const DRAW = { tasks: drawTasks, timeline: drawTimeline, curve: drawCurve, program: drawProgram };
const HINT = "Click a task for its source and tiles. Scroll to zoom, drag to pan, and double-click to reset.";
const panels = data.tabs.map(() => createElement("div", { hidden: true }));
const buttons = data.tabs.map((tab, n) => createElement("button", { role: "tab", onclick: () => showTab(n) }, tab.title));

async function showTab(chosen) {
  const tab = data.tabs[chosen], panel = panels[chosen];
  panels.forEach((other, n) => (other.hidden = n !== chosen));
  buttons.forEach((button, n) => (button.ariaSelected = n === chosen));
  details.textContent = ["tasks", "timeline"].includes(tab.kind) ? HINT : "";
  await (tab.drawing ??= DRAW[tab.kind](panel, tab));
  panel.classList.add("drawn");
}

document.querySelector("nav").append(...buttons);
document.querySelector("main").append(...panels);
document.getElementById("fields").append(...data.fields.flatMap(([label, text]) => createEntry(label, text)));
showTab(0);
