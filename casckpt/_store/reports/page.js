// Draws the report's charts from the data that page.py wrote. Users' text is only ever set as textContent.
"use strict";

const COLORS = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #6f42c1 #8c6d31 #6b8e23 #555555".split(" ");
const RED = "#d1242f";
// Every mark is an element of its own, so that many more would make the page crawl.
const MOST_MARKS = 1500;
const MARKS = [
  { key: "● kept", symbol: "circle", size: 7, applies: (save) => save.kept },
  { key: "□ pushed", symbol: "square-open", size: 12, applies: (save) => save.remotes },
  { key: "◇ tagged", symbol: "diamond-open", size: 15, applies: (save) => save.tags },
  { key: "✕ suspect", symbol: "x", size: 10, color: RED, applies: (save) => save.suspect },
  { key: "★ best", symbol: "star", size: 14, applies: (save) => save.best },
];
const OTHER_KEYS = ["▲ NaN or infinite", "┄ abandoned", "Drag to zoom, double-click to reset."];

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(tag, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Turns the runs' columns into one object for each save, which knows the save that it followed.
function unpack(runs) {
  for (const [number, run] of runs.entries()) {
    const current = {};
    run.color = COLORS[number % COLORS.length];
    run.saves = run.steps.map((step, at) => {
      for (const fact in run.stretches) if (at in run.stretches[fact]) current[fact] = run.stretches[fact][at];
      return { run, at, step, best: at === run.best, ...current };
    });
  }
  for (const run of runs) {
    for (const save of run.saves) {
      const branch = run.branches[save.at];
      save.parent = branch === undefined ? run.saves[save.at - 1] : branch && runs[branch[0]].saves[branch[1]];
    }
  }
}

// The panel that describes one save.

function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}

function refOf(save) {
  const isAlone = save.run.saves.every((other) => other === save || other.step !== save.step);
  return `${save.run.name}:${save.step}${isAlone ? "" : `@${save.author}`}`;
}

function describe(save) {
  const ref = refOf(save);
  const metrics = Object.entries(save.run.metrics).filter(([, values]) => values[save.at] !== null);
  const facts = [
    save.best && (save.run.winner ? "the winner" : "the best of its run"),
    save.suspect && `suspect: ${save.suspect}`,
    save.abandoned && "abandoned",
    ...metrics.slice(0, 6).map(([number, values]) => `${data.metrics[number]} ${values[save.at]}`),
    save.tags && `tags: ${save.tags}`,
    save.remotes && `in ${save.remotes}`,
    save.commit && `commit ${save.commit.replace(/^(.{8})[0-9a-f]+/, "$1")}`,
  ];
  const store = save.kept ? data.store : save.remote;
  const command = store && `casckpt export ${ref.startsWith("-") ? "-- " : ""}${quoted(store)} ${quoted(ref)} out`;
  byId("ref").textContent = ref;
  byId("facts").textContent = facts.filter(Boolean).join(" · ");
  byId("command").textContent = command || "";
  byId("gone").hidden = Boolean(command);
  byId("step").hidden = false;
}

function point(event, isClick) {
  const { data: trace, pointIndex } = event.points[0];
  const classes = byId("step").classList;
  if (isClick) classes.add("pinned");
  if (isClick || !classes.contains("pinned")) describe(trace.saveAt(pointIndex));
}

// The charts. `valueOf` gives a save's number, text for NaN or infinity, or null if it was not measured.

function trace(saves, y, style) {
  const x = saves.map((save) => save && save.step);
  return { x, y: saves.map((save) => save && y(save)), saveAt: (at) => saves[at], hoverinfo: "none", ...style };
}

// Orders the saves so that a line joins each to its nearest measured ancestor. A null lifts the pen.
function path(saves, valueOf) {
  const points = [];
  for (const save of saves) {
    let before = save.parent;
    // Counted, since a damaged log could lead in a circle.
    for (let left = 1e5; left && before && valueOf(before) === null; left--) before = before.parent;
    if (before && typeof valueOf(before) !== "number") before = null;
    if (!before || points.at(-1) !== before) points.push(null, before || null);
    points.push(save);
  }
  return points;
}

function marks(saves, y, { symbol, size, color }, axis = "y") {
  const stride = Math.ceil(saves.length / MOST_MARKS);
  const drawn = saves.filter((_, at) => at % stride === 0);
  const marker = { symbol, size, color: color || drawn.map((save) => save.run.color) };
  return trace(drawn, y, { mode: "markers", marker, yaxis: axis, cliponaxis: false });
}

function traces(valueOf) {
  const runs = data.runs.filter((run) => run.checkbox.checked).reverse(); // The best is drawn last, on top.
  const saves = runs.flatMap((run) => run.saves);
  const isNumber = (save) => typeof valueOf(save) === "number";
  const numbers = saves.filter(isNumber);
  const lines = runs.flatMap((run) =>
    [true, false].map((abandoned) => {
      const own = run.saves.filter((save) => isNumber(save) && Boolean(save.abandoned) === abandoned);
      return trace(path(own, valueOf), valueOf, {
        mode: numbers.length > MOST_MARKS ? "lines" : "lines+markers",
        line: { color: run.color, width: run.winner ? 2.5 : 1.3, dash: abandoned ? "dot" : "solid" },
        marker: { size: 3 },
      });
    }),
  );
  const broken = saves.filter((save) => typeof valueOf(save) === "string");
  const atTheTop = () => 0.97;
  const all = [
    ...lines,
    ...MARKS.map((mark) => marks(numbers.filter(mark.applies), valueOf, mark)),
    marks(broken, atTheTop, { symbol: "triangle-up", size: 12 }, "y2"),
    ...MARKS.map((mark) => marks(broken.filter(mark.applies), atTheTop, mark, "y2")),
  ];
  return all.filter((each) => each.x.length);
}

function addChart(title, valueOf, yaxis = {}) {
  const section = element("section", byId("charts"));
  const header = element("header", section);
  element("h2", header, { textContent: title });
  const label = element("label", header);
  const isLog = element("input", label, { type: "checkbox", onchange: () => chart.draw() });
  label.append(" log scale");
  const plot = element("div", section, { className: "plot" });
  const chart = {
    plot,
    isStale: true,
    draw() {
      const isNew = !plot.data;
      const axis = { gridcolor: "#eef1f4", zeroline: false, automargin: true };
      const layout = {
        margin: { l: 50, r: 14, t: 12, b: 36 },
        showlegend: false,
        hovermode: "closest",
        xaxis: { ...axis, title: { text: "step", standoff: 4 }, tickformat: ",d", ...wholeTicks() },
        yaxis: { ...axis, type: isLog.checked ? "log" : "linear", minorloglabels: "complete", ...yaxis },
        yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      };
      Plotly.react(plot, traces(valueOf), layout, { responsive: true, displayModeBar: false });
      if (isNew) plot.on("plotly_hover", (event) => point(event, false));
      if (isNew) plot.on("plotly_click", (event) => point(event, true));
      chart.isStale = false;
    },
  };
  return chart;
}

// Over a few steps, plotly would put ticks between them.
function wholeTicks() {
  const steps = data.runs.flatMap((run) => run.steps);
  return steps.every((step) => Math.abs(step - steps[0]) < 8) ? { dtick: 1 } : {};
}

// A chart is drawn only once it is in view, since a sweep may have hundreds of metrics.
function drawWhenSeen(charts) {
  const byPlot = new Map(charts.map((chart) => [chart.plot, chart]));
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting && byPlot.get(target).isStale) byPlot.get(target).draw();
    }
  });
  return () => {
    observer.disconnect();
    for (const chart of charts) {
      chart.isStale = true;
      observer.observe(chart.plot);
    }
  };
}

function main() {
  unpack(data.runs);
  if (!data.runs.length) return;
  const charts = data.metrics.map((name, number) =>
    addChart(name, (save) => save.run.metrics[number]?.[save.at] ?? null),
  );
  const added = (save) => save.run.megabytes[save.at] * 1e6;
  charts.push(addChart("Bytes that each save added", added, { tickformat: "~s", rangemode: "tozero" }));
  const redraw = drawWhenSeen(charts);

  const [all, ...checkboxes] = document.querySelectorAll("#runs input");
  for (const [number, run] of data.runs.entries()) {
    run.checkbox = Object.assign(checkboxes[number], { onchange: redraw });
    run.checkbox.style.accentColor = run.color;
  }
  all.style.accentColor = "#59636e";
  all.onchange = () => {
    for (const checkbox of checkboxes) checkbox.checked = all.checked;
    redraw();
  };

  const saves = data.runs.flatMap((run) => run.saves);
  const isThinned = MARKS.some((mark) => saves.filter(mark.applies).length > MOST_MARKS);
  const advice = isThinned ? ["Only some of the marks are drawn, until fewer runs are ticked."] : [];
  for (const text of [...MARKS.map((mark) => mark.key), ...OTHER_KEYS, ...advice]) {
    element("span", byId("key"), { textContent: text });
  }
  const first = data.runs[0].saves[data.runs[0].best] || data.runs[0].saves.at(-1);
  if (first) describe(first);
  byId("release").onclick = () => byId("step").classList.remove("pinned");
  redraw();
}

main();
