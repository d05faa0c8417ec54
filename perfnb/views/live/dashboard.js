// The browser's half of the live dashboard. The snapshot's layout is described in snapshot.py.

const SLOWEST_REDRAW_MS = 5000;

function decode(view) {
  const length = view.getUint32(0, true);
  const bytes = view.buffer.slice(view.byteOffset + 4, view.byteOffset + view.byteLength);
  const snapshot = JSON.parse(new TextDecoder().decode(new Uint8Array(bytes, 0, length)));
  const values = new Float32Array(bytes, length);
  let at = 0;
  const take = (count) => values.slice(at, (at += count));
  snapshot.series = snapshot.series.map(([key, count]) => [key, { x: take(count), y: take(count) }]);
  return snapshot;
}

// Python callbacks wait until the cell ends, so Stop has to reach the kernel from here.
function wireStop(button, manager) {
  const kernel = manager?.kernel;
  if (typeof kernel?.interrupt === "function") button.onclick = () => kernel.interrupt();
  else button.remove();
}

// For every colour and font it draws, Bokeh first looks for a CSS override. We set none, and the
// lookups force style recalculations that are half the cost of a repaint. This copy is ours alone.
function skipStyleLookups(view) {
  let owner = view.visuals?.background_fill;
  while (owner && !Object.hasOwn(owner, "_get_css_value")) owner = Object.getPrototypeOf(owner);
  if (owner) owner._get_css_value = () => "";
}

function redraw(plot, limits, snapshot) {
  for (const [key, data] of snapshot.series) {
    const source = plot.document.get_model_by_name(key);
    if (source) source.data = data;
  }
  plot.x_range.setv({ start: 0, end: snapshot.last_step });
  plot.y_range.setv({ start: limits[0], end: limits[1] });
}

function render({ model, el }) {
  el.innerHTML = model.get("skeleton");
  wireStop(el.querySelector(".perfnb-stop"), model.widget_manager);
  const views = new Map();
  let bokeh = null;
  let closed = false;
  let frame = 0;
  let drawnAt = -Infinity;
  let firstStepAt = null;

  function paint() {
    frame = 0;
    const snapshot = decode(model.get("snapshot"));
    for (const part of el.querySelectorAll("[data-part]")) {
      part.innerHTML = snapshot[part.dataset.part];
    }
    // The browser often shares its cores with the training. The longer a run has lasted, the less
    // a moment changes its charts, so they are redrawn more and more seldom.
    const now = performance.now();
    if (snapshot.steps === 0 && drawnAt > 0) return; // set-up may be timing kernels
    if (snapshot.steps > 0) firstStepAt ??= now;
    if (now - drawnAt < Math.min(SLOWEST_REDRAW_MS, (now - (firstStepAt ?? now)) / 3)) return;
    drawnAt = now;
    for (const [key, view] of views) redraw(view.model, snapshot.limits[key], snapshot);
  }

  // A hidden tab gets no frames, so it takes no processor time from the training.
  function schedule() {
    if (!closed) frame ||= requestAnimationFrame(paint);
  }

  async function embed() {
    const id = model.get("library");
    bokeh = await bokehFor(id, async () => (await model.widget_manager.get_model(id)).get("code"));
    for (const [key, item] of Object.entries(JSON.parse(model.get("documents")))) {
      if (closed) return;
      const [view] = await bokeh.embed.embed_item(item, el.querySelector(`[data-chart="${key}"]`));
      if (closed) return discardPlot(bokeh, view);
      skipStyleLookups(view);
      views.set(key, view);
    }
    drawnAt = -Infinity;
    schedule();
  }

  model.on("change:snapshot", schedule);
  paint();
  embed().catch((error) => closed || console.error("perfnb: the charts did not load", error));
  return () => {
    closed = true;
    cancelAnimationFrame(frame);
    model.off("change:snapshot", schedule);
    views.forEach((view) => discardPlot(bokeh, view));
    views.clear();
  };
}

export default { render };
