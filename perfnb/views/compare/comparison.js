// The controls and plots of a comparison. Every verdict was computed in Python; see html.py.

const AXES = { step: "step", samples: "samples", seconds: "wall time, s" };
const MOST_DOTS = 30;

// An exponential moving average, scaled so that its start is not pulled towards zero.
function smoothed(values, weight) {
  let sum = 0;
  let total = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = weight * sum + value;
    total = weight * total + 1;
    return sum / total;
  });
}

function menu(label, options, chosen, onchange) {
  const style = "color:#222;background:#fff";
  const items = options.map(([value, text]) => make("option", { value, style }, text));
  const select = make("select", { style: `${FIELD}max-width:220px`, ariaLabel: label }, ...items);
  select.value = chosen;
  select.onchange = () => onchange(select.value);
  return select;
}

function fill(view, name, rows) {
  const columns = ["x", "y", "color", "label"].map((key) => [key, rows.map((row) => row[key])]);
  view.model.document.get_model_by_name(name).data = Object.fromEntries(columns);
}

function draw(view, lines, faint = []) {
  const sparse = lines.filter((line) => line.x.length <= MOST_DOTS);
  const dots = sparse.flatMap((line) => line.x.map((x, at) => ({ ...line, x, y: line.y[at] })));
  fill(view, "lines", lines);
  fill(view, "faint", faint);
  fill(view, "dots", dots);
  view.reset();
}

function metricLines(runs, { metric, axis, smoothing, log }) {
  const plottable = (values) => values.map((y) => (y === null || (log && y <= 0) ? NaN : y));
  const [lines, faint] = [[], []];
  for (const { curves, color, label } of runs) {
    if (!Object.hasOwn(curves, metric)) continue;
    const { value, low, high, [axis]: x } = curves[metric];
    lines.push({ color, label, x, y: plottable(smoothed(value, smoothing)) });
    if (low) {
      const y = plottable(low.flatMap((lowest, at) => [lowest, high[at]]));
      faint.push({ color, label, x: x.flatMap((one) => [one, one]), y });
    } else if (smoothing > 0) faint.push({ color, label, x, y: plottable(value) });
  }
  return [lines, faint];
}

// Frees the plots of views that have been replaced or cleared.
function discardOldPlots(slot, root, views, bokeh) {
  const shown = (globalThis.perfnbComparisons ??= new Set());
  for (const old of shown) {
    if (old.root.isConnected || (old.slot !== slot && shown.size < 20)) continue;
    shown.delete(old);
    for (const view of old.views) discardPlot(old.bokeh, view);
  }
  shown.add({ slot, root, views, bokeh });
}

async function showCharts(root, place, data, state, library) {
  const bokeh = await bokehFor(data.version, () => fromBase64(library));
  const runs = data.runs.map((run) => {
    const { name, color } = data.groups[run.group];
    return { ...run, color, label: `${name} (${run.label})` };
  });
  const boxes = { linear: make("div"), log: make("div"), spread: make("div") };
  const views = {};

  function update(change) {
    Object.assign(state, change);
    boxes.linear.hidden = state.log;
    boxes.log.hidden = !state.log;
    if (!views.spread) return;
    const shown = runs.filter((run) => !state.hidden.includes(run.group));
    draw(state.log ? views.log : views.linear, ...metricLines(shown, state));
    const timed = shown.filter((run) => run.times);
    const spreads = timed.map(({ color, label, times }) => ({ color, label, x: times }));
    draw(views.spread, spreads.map((line) => ({ ...line, y: data.percents })));
  }

  const metrics = data.metrics.map((name) => [name, name]);
  const slider = make("input", { type: "range", min: 0, max: 0.98, step: 0.02 });
  slider.style.width = "90px";
  slider.value = state.smoothing;
  slider.oninput = () => update({ smoothing: slider.valueAsNumber });
  const log = make("input", { type: "checkbox", checked: state.log });
  log.onchange = () => update({ log: log.checked });
  const controls = bar(
    labelled(
      menu("Metric", metrics, state.metric, (metric) => update({ metric })),
      "by",
      menu("X axis", Object.entries(AXES), state.axis, (axis) => update({ axis })),
    ),
    labelled("smoothing", slider),
    labelled(log, "log scale"),
  );
  const legend = data.groups.map(({ name, color }, group) => {
    const box = make("input", { type: "checkbox", checked: !state.hidden.includes(group) });
    box.style.accentColor = color;
    box.onchange = () => {
      const others = state.hidden.filter((other) => other !== group);
      update({ hidden: box.checked ? others : [...others, group] });
    };
    return labelled(box, name);
  });
  const muted = (text) => make("span", { style: `color:${GREY}` }, text);
  const column = (style, ...parts) => make("div", { style: `${style};min-width:0` }, ...parts);
  const caption = bar(labelled("Step time", muted("share of steps within it, after warm-up")));
  caption.style.minHeight = "23px";
  const charts = make(
    "div",
    { style: "display:flex;flex-wrap:wrap;gap:0 16px", ondblclick: () => update({}) },
    column("flex:3 1 480px", controls, boxes.linear, boxes.log),
    column("flex:2 1 300px", caption, boxes.spread),
  );
  controls.nextSibling.className = boxes.log.className = "perfnb-metric";
  charts.lastChild.hidden = !runs.some((run) => run.times);
  place.replaceChildren(charts, bar(...legend, muted("Drag to zoom; double-click to zoom out.")));

  for (const [key, box] of Object.entries(boxes)) {
    [views[key]] = await bokeh.embed.embed_item(data.documents[key], box);
  }
  discardOldPlots(data.slot, root, Object.values(views), bokeh);
  update({});
  root.dataset.ready = "";
}

function download(text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/html" }));
  make("a", { href, download: "comparison.html" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

async function start(root, part, data, library) {
  const untouched = root.cloneNode(true);
  // A new pick from the table keeps the metric, the axis and the rest as they were set.
  const states = (globalThis.perfnbStates ??= new Map());
  const state = {
    ...{ axis: "step", smoothing: 0, log: false },
    ...states.get(data.slot),
    ...{ baseline: 0, hidden: [] },
    ...JSON.parse(root.dataset.state ?? "{}"),
  };
  if (!data.metrics.includes(state.metric)) state.metric = data.metrics[0];
  if (data.slot) states.set(data.slot, state);

  function setBaseline(index) {
    state.baseline = index;
    for (const name of ["top", "waterfalls"]) part(name).innerHTML = data.baselines[index][name];
  }

  function save() {
    untouched.dataset.state = JSON.stringify(state);
    download(data.opening + untouched.outerHTML);
  }

  const names = data.baselines.map(({ name }, index) => [index, name]);
  const choice = labelled("baseline", menu("Baseline", names, state.baseline, setBaseline));
  const tools = bar(...(names.length > 1 ? [choice] : []), button("Save as HTML", save));
  tools.style.cssText += "float:right;margin:0 0 4px 12px";
  part("tools").replaceChildren(tools);
  setBaseline(state.baseline);
  if (data.documents) await showCharts(root, part("charts"), data, state, library);
}
