"use strict";
// Draws the page from what data.py has worked out. Names only ever go in as text.

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const MOST_ROWS = 1000;
const RED = "#c00000";
const SEVERITY_COLORS = { error: RED, warning: "#ed7d31", note: "#8c8c8c" };
// Named one by one, since newer versions add a button that uploads the chart.
const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
const colorscale = data.palette.map((color, place) => [place / (data.palette.length - 1), `#${color}`]);

// Plotly reads a few HTML tags in its labels.
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const wrapped = (text) => text.match(/\S.{0,70}(?=\s|$)|\S+/g)?.map(literal).join("<br>") ?? "";
const range = (length) => Array.from({ length }, (_, place) => place);

const decoded = new Map();
function unpack(text, Type) {
  if (!decoded.has(text)) {
    const characters = atob(text);
    const bytes = new Uint8Array(characters.length);
    for (let place = 0; place < bytes.length; place++) bytes[place] = characters.charCodeAt(place);
    decoded.set(text, new Type(bytes.buffer));
  }
  return decoded.get(text);
}

function draw(id, traces, layout) {
  const shared = { font: { size: 11 }, margin: { l: 60, r: 10, t: 30, b: 30 }, hoverlabel: { namelength: -1 } };
  return Plotly.react(id, traces, { ...shared, ...layout }, { displaylogo: false, responsive: true, modeBarButtons });
}

const heading = (text) => ({ text: `<b>${literal(text)}</b>`, x: 0, xref: "paper", font: { size: 13 } });
const labelled = (labels, most) => {
  const tickvals = range(labels.length).filter((place) => place % Math.ceil(labels.length / most) === 0);
  return { tickvals, ticktext: tickvals.map((place) => literal(labels[place])), automargin: true, zeroline: false };
};

// Panels one above the other, on one axis of steps. Each has a title, traces, an axis and levels.
function drawStack(id, panels, panelHeight) {
  const height = panels.length * panelHeight + 60;
  const layout = { height, annotations: [], shapes: [], showlegend: false };
  const traces = panels.flatMap((panel, place) => {
    const number = place ? place + 1 : "";
    const top = 1 - place / panels.length;
    const domain = [Math.max(top - 1 / panels.length + 28 / height, 0), top];
    layout[`yaxis${number}`] = { domain, exponentformat: "e", zeroline: false, ...panel.axis };
    layout.xaxis = { anchor: `y${number}`, zeroline: false, showspikes: true, spikemode: "across", spikethickness: 1 };
    const note = { xref: "paper", showarrow: false, yanchor: "bottom" };
    const key = panel.key ? `   ${panel.key}` : "";
    layout.annotations.push({ ...note, text: `<b>${literal(panel.title)}</b>${key}`, x: 0, y: top, yref: "paper" });
    for (const [label, level] of panel.levels ?? []) {
      const line = { color: RED, width: 1, dash: "dash" };
      const text = { text: literal(label), textposition: "end", font: { color: RED, size: 10 } };
      layout.shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, yref: `y${number}`, y0: level, y1: level, line, label: text });
    }
    return panel.traces.map((trace) => ({ ...trace, yaxis: `y${number}` }));
  });
  for (const { step, severity } of data.findings) {
    const line = { color: SEVERITY_COLORS[severity], width: 1, dash: "dot" };
    layout.shapes.push({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line });
  }
  return draw(id, traces, layout);
}

function curvePanel(curve, place) {
  const [low, high, unit] = curve.scale;
  const color = (number) => `#${data.colors[number % data.colors.length]}`;
  const traces = curve.lines.map(({ label, steps, values }, number) => ({
    x: steps, y: values, name: literal(label), mode: steps.length > 30 ? "lines" : "lines+markers",
    line: { color: color(number), width: 1.5 },
  }));
  const marks = (steps, marker, text) => ({
    x: steps, y: steps.map(() => high), mode: "markers", marker, text, hoverinfo: "x+text", cliponaxis: false,
  });
  traces.push(marks(curve.nonfinite_steps, { color: RED, size: 6 }, "NaN or inf"));
  if (place === 0) {
    const marker = { symbol: "triangle-down", size: 12, color: data.findings.map((f) => SEVERITY_COLORS[f.severity]) };
    const texts = data.findings.map(({ rule, message }) => wrapped(`${rule}: ${message}`));
    traces.push({ ...marks(data.findings.map(({ step }) => step), marker, texts), name: "findings" });
  }
  const keys = curve.lines.map(({ label }, number) => `<span style="color:${color(number)}">${literal(label)}</span>`);
  const axis = unit ? { range: [low, high] } : { type: "log", range: [low, high].map(Math.log10), dtick: Math.ceil(Math.log10(high / low) / 4) };
  return { title: curve.title, key: keys.length > 1 ? keys.join("  ") : "", traces, axis, levels: curve.levels };
}

function drawDepth({ depth }) {
  const traces = depth.series.map(([label, , values], place) => {
    const [color, width, size, dashed] = depth.looks[place];
    return {
      x: range(values.length), y: values, name: literal(label), text: depth.names.map(literal),
      mode: !width ? "markers" : size ? "lines+markers" : "lines", marker: { size: size + 2 },
      line: { color: `#${color}`, width: width * 1.2, dash: dashed ? "dash" : "solid" },
      hovertemplate: "%{text}<br>%{y:.2e}",
    };
  });
  const height = Math.max(460, element("timeline").clientHeight);
  const yaxis = { type: "log", exponentformat: "e", range: [depth.low - 0.2, depth.high + 0.2] };
  return draw("depth", traces, { title: heading(depth.title), height, xaxis: labelled(depth.labels, 32), yaxis });
}

// A row for each role and a column for each block, of the layers that pass the filter.
function drawBlocks(table, layers) {
  const places = (key) => [...new Set(layers.map((layer) => layer[key]))].sort((a, b) => a - b);
  const [blocks, roles] = [places("block"), places("role")];
  const [column, row] = [blocks, roles].map((all) => new Map(all.map((index, place) => [index, place])));
  const cells = roles.map(() => blocks.map(() => []));
  for (const layer of layers) cells[row.get(layer.role)][column.get(layer.block)].push(layer);
  const middle = (own) => own.toSorted((a, b) => a.median - b.median)[own.length >> 1];
  const each = (read) => cells.map((line) => line.map((own) => (own.length ? read(middle(own), own.length) : null)));
  const [zmin, zmax] = table.decades;
  const tickvals = range(zmax - zmin + 1).map((decade) => zmin + decade);
  const trace = {
    type: "heatmap", colorscale, zmin, zmax, hoverinfo: "text", hoverongaps: false, xgap: 1, ygap: 1,
    z: each(({ median }) => (median > 0 ? Math.log10(median) : zmin)),
    text: each((layer, count) => `${literal(layer.name)}${count > 1 ? `, the middle one of ${count}` : ""}<br>${layer.figures[0]}, ${layer.status}`),
    customdata: each((layer) => layer.name),
    colorbar: { thickness: 10, tickvals, ticktext: tickvals.map((decade) => `1e${decade}`) },
  };
  return draw("blocks", layers.length ? [trace] : [], {
    title: heading(`${table.subject} RMS by block and role, the median over the steps`),
    height: 130 + 20 * Math.min(roles.length, 60),
    xaxis: { ...labelled(blocks.map((index) => table.blocks[index]), 40), showgrid: false },
    yaxis: { ...labelled(roles.map((index) => table.roles[index]), 60), showgrid: false, autorange: "reversed" },
  });
}

function tableRow(tag, texts) {
  const row = document.createElement("tr");
  row.append(...texts.map((textContent) => Object.assign(document.createElement(tag), { textContent })));
  return row;
}

function listLayers(table, layers) {
  const titles = ["Layer", "Status", "Median", "Largest", ...(table.hasUpdates ? ["Update", "Update / weight"] : [])];
  element("layers").tHead.replaceChildren(tableRow("th", [...titles, "Finding"]));
  const rows = layers.slice(0, MOST_ROWS).map(({ name, status, figures, findings }) => {
    const row = tableRow("td", [name.slice(table.prefix.length), status, ...figures, findings.join(", ")]);
    row.classList.toggle("troubled", status !== "ok");
    return Object.assign(row, { title: name, onclick: () => choose(name) });
  });
  element("layers").tBodies[0].replaceChildren(...rows);
  const listed = layers.length > MOST_ROWS ? `. The table lists the first ${MOST_ROWS}` : "";
  element("count").textContent = `${layers.length} of ${table.layers.length} layers${table.prefix && ` within ${table.prefix.slice(0, -1)}`}${listed}`;
}

function historyPanel({ title, isLog, names, steps, values }, name) {
  const start = names.indexOf(name) * steps.length;
  const traces = values.map((packed, place) => ({
    x: steps, name: "", connectgaps: true,
    y: unpack(packed, Float32Array).slice(start, start + steps.length).map((y) => (isLog && y === 0 ? NaN : y)),
    mode: steps.length > 30 ? "lines" : "lines+markers", fill: place ? "tonexty" : "none",
    line: { color: `#${data.colors[0]}`, width: 1.5 },
  }));
  return { title, traces, axis: { type: isLog ? "log" : "linear" } };
}

function histogramPanel({ title, steps, lowest, shares }) {
  const flat = unpack(shares, Uint16Array);
  const octaves = flat.length / steps.length;
  const z = range(octaves).map((octave) => steps.map((_, place) => flat[octave * steps.length + place] / 65535));
  const y = range(octaves + 1).map((octave) => 2 ** (lowest + octave));
  const hovertemplate = "step %{x}: %{z:.1%} near %{y:.1e}<extra></extra>";
  const levels = Object.entries(data.formats).map(([format, power]) => [`smallest ${format}`, 2 ** power]);
  return {
    title, traces: [{ type: "heatmap", x: steps, y, z, colorscale, showscale: false, hovertemplate }], axis: { type: "log" },
    levels: levels.filter(([, level]) => y[0] <= level && level <= y.at(-1)),
  };
}

function choose(name) {
  element("chosen").textContent = name;
  for (const row of element("layers").tBodies[0].rows) row.classList.toggle("chosen", row.title === name);
  const panels = [
    ...data.histories.filter(({ names }) => names.includes(name)).map((history) => historyPanel(history, name)),
    ...data.histograms.filter((histogram) => histogram.name === name).map(histogramPanel),
  ];
  return drawStack("detail", panels, panels.length > 2 ? 160 : 240);
}

function refresh() {
  const table = data.tables[element("kind").selectedIndex];
  const words = element("filter").value.toLowerCase().split(/\s+/);
  const layers = table.layers.filter(({ name }) => words.every((word) => name.toLowerCase().includes(word)));
  listLayers(table, layers);
  return drawBlocks(table, layers);
}

async function start() {
  element("thinned").textContent = data.thinned.length ? `Thinned: ${data.thinned.join(" ")} The log has it all.` : "";
  if (data.curves.length) await drawStack("timeline", data.curves.map(curvePanel), Math.max(400 / data.curves.length, 110));
  element("explorer").hidden = !data.tables.length;
  if (data.tables.length) {
    element("kind").append(...data.tables.map(({ subject }) => new Option(subject)));
    const showKind = () => Promise.all([drawDepth(data.tables[element("kind").selectedIndex]), refresh()]);
    element("kind").onchange = showKind;
    element("filter").oninput = refresh;
    await showKind();
    element("blocks").on("plotly_click", async ({ points }) => {
      if (!points[0].customdata) return;
      await choose(points[0].customdata);
      element("detail").scrollIntoView({ block: "nearest" });
    });
  }
  document.body.dataset.readyAfter = Math.round(performance.now());
}

start();
