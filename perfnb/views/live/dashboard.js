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
function interruptible(manager) {
  const kernel = manager?.kernel ?? manager?.notebook?.kernel; // JupyterLab's, or Notebook 6's
  return typeof kernel?.interrupt === "function" ? kernel : null;
}

function markLost(status) {
  status.textContent = "ended with its kernel";
  status.style.color = status.style.borderColor = GREY;
}

// For every colour and font it draws, Bokeh first looks for a CSS override. We set none, and the
// lookups force style recalculations that are half the cost of a repaint. This copy is ours alone.
function skipStyleLookups(view) {
  let owner = view.visuals?.background_fill;
  while (owner && !Object.hasOwn(owner, "_get_css_value")) owner = Object.getPrototypeOf(owner);
  if (owner) owner._get_css_value = () => "";
}

// Bokeh starts only in an element that is on the page, which a clear_output may end at any moment.
async function embedIn(parent, bokeh, item) {
  const holder = make("div", { style: "position:fixed;top:0;width:300px;visibility:hidden" });
  try {
    const [view] = await bokeh.embed.embed_item(item, document.body.appendChild(holder));
    return view;
  } finally {
    parent.appendChild(holder).removeAttribute("style");
  }
}

function redraw(plot, limits, snapshot) {
  for (const [key, data] of snapshot.series) {
    const source = plot.document.get_model_by_name(key);
    if (source) source.data = data;
  }
  plot.x_range.setv({ start: 0, end: snapshot.last_step });
  plot.y_range.setv({ start: limits[0], end: limits[1] });
}

function dashboard(first) {
  const root = make("div", { innerHTML: first.get("skeleton") });
  const stop = root.querySelector(".perfnb-stop");
  const views = new Map();
  let [bytes, kernel, bokeh, embedding] = [null, null, null, null];
  let state = "live"; // then "over" or "lost", and at last "discarded"
  let frame = 0;
  let drawnAt = -Infinity;
  let firstStepAt = null;

  function paint() {
    frame = 0;
    const snapshot = decode(bytes);
    for (const part of root.querySelectorAll("[data-part]")) {
      part.innerHTML = snapshot[part.dataset.part];
    }
    const status = root.querySelector(".perfnb-status");
    const isRunning = status.textContent === "running";
    if (isRunning && state === "lost") markLost(status);
    // After the run, Stop would interrupt some other cell.
    stop.style.display = isRunning && state === "live" && kernel ? "" : "none";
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
    if (state !== "discarded") frame ||= requestAnimationFrame(paint);
  }

  function drawAll() {
    drawnAt = -Infinity;
    schedule();
  }

  async function embed() {
    bokeh = await bokehFor(first.get("version"), () => first.get("library"));
    for (const [key, item] of Object.entries(JSON.parse(first.get("documents")))) {
      if (state === "discarded") return;
      const view = await embedIn(root.querySelector(`[data-chart="${key}"]`), bokeh, item);
      if (state === "discarded") return discardPlot(bokeh, view);
      skipStyleLookups(view);
      views.set(key, view);
    }
    drawAll();
  }

  function report(error) {
    if (state !== "discarded") console.error("perfnb: the charts did not load", error);
  }

  stop.onclick = () => kernel.interrupt();
  return {
    root,
    placed: () => (embedding ??= embed().catch(report)),
    follow(model) {
      state = "live";
      kernel = interruptible(model.widget_manager);
      model.on("change:snapshot", () => schedule((bytes = model.get("snapshot"))));
      bytes = model.get("snapshot");
      paint();
    },
    end(isLost) {
      state = isLost ? "lost" : "over";
      drawAll();
    },
    discard() {
      state = "discarded";
      cancelAnimationFrame(frame);
      views.forEach((view) => discardPlot(bokeh, view));
      views.clear();
    },
  };
}

export default inSlot(dashboard);
