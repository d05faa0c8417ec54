// Sorts the report's tables, and zooms its icicle chart and step timeline. It needs no kernel.
(() => {
  const GREY = "#858b94";
  const duration = (s) =>
    s >= 1 ? `${+s.toPrecision(3)} s`
    : s >= 1e-3 ? `${+(s * 1e3).toPrecision(3)} ms`
    : `${+(s * 1e6).toPrecision(3)} µs`;

  // A first click sorts, a second reverses, and a third restores the order.
  function sortable(table) {
    const body = table.tBodies[0];
    const rows = [...body.rows];
    const headings = [...table.tHead.rows[0].cells];
    const labels = headings.map((heading) => heading.textContent);
    let sorted = { column: -1, clicks: 0 };
    headings.forEach((heading, column) => {
      heading.style.cursor = "pointer";
      heading.onclick = () => {
        sorted = { column, clicks: sorted.column === column ? (sorted.clicks + 1) % 3 : 1 };
        const sign = [0, 1, -1][sorted.clicks];
        const numeric = "value" in rows[0].cells[column].dataset;
        const order = (a, b) =>
          numeric
            ? b.dataset.value - a.dataset.value
            : a.title.localeCompare(b.title, undefined, { numeric: true });
        body.append(...[...rows].sort((a, b) => sign * order(a.cells[column], b.cells[column])));
        headings.forEach((other, at) => (other.textContent = labels[at]));
        if (sign) heading.textContent += sign > 0 === numeric ? " ▾" : " ▴";
      };
    });
    const filter = table.closest("details").querySelector("[data-filter]");
    if (!filter) return;
    filter.style.display = "block";
    filter.oninput = ({ target }) => {
      for (const row of rows) {
        const mean = row.cells[labels.indexOf("mean")].dataset.value;
        row.style.display = mean * 1e6 < target.value ? "none" : "";
      }
    };
  }

  function zoomable(icicle) {
    const span = (block) => block.dataset.span.split(" ").map(Number);
    let zoomed = null;
    icicle.style.cursor = "pointer";
    icicle.nextElementSibling.append(" · click to zoom");
    icicle.onclick = ({ target }) => {
      const block = target.closest("[data-span]");
      zoomed = block === zoomed ? null : block;
      const [from, size] = zoomed ? span(zoomed) : [0, 1];
      for (const row of icicle.children) {
        let edge = 0;
        for (const other of row.children) {
          const [left, width] = span(other);
          const begin = Math.max(edge, (left - from) / size);
          const end = Math.min(1, (left + width - from) / size);
          other.style.display = end - begin > 1e-4 ? "" : "none";
          if (other.style.display) continue;
          other.style.marginLeft = `${(begin - edge) * 99.9}%`;
          other.style.width = `${(end - begin) * 99.9}%`;
          edge = end;
        }
      }
    };
  }

  function timeline(holder) {
    const { phases, width, steps, sampled, bars } = JSON.parse(holder.dataset.timeline);
    const values = new Float32Array(Uint8Array.from(atob(bars), (c) => c.charCodeAt(0)).buffer);
    const names = Object.keys(phases);
    const bar = (at) => values.subarray(at * (names.length + 1), (at + 1) * (names.length + 1));
    const count = values.length / (names.length + 1);
    const [LEFT, TOP, FLOOR, HEIGHT] = [56, 8, 128, 148];
    const canvas = document.createElement("canvas");
    const caption = document.createElement("div");
    canvas.style.cssText = `display:block;width:100%;height:${HEIGHT}px;cursor:crosshair`;
    caption.style.fontSize = "11px";
    holder.replaceChildren(canvas, caption);
    const hint =
      (width > 1 ? `Each bar is the mean of ${width} steps, with a mark at the slowest. ` : "") +
      "Drag to zoom, and double-click to see all. The axis leaves out step 0.";
    let [first, last] = [0, count];
    let dragged = null;

    const pitch = () => (canvas.clientWidth - LEFT) / (last - first);
    const barAt = ({ offsetX }) =>
      Math.max(first, Math.min(last - 1, first + Math.floor((offsetX - LEFT) / pitch())));

    function ticks(low, high, most, least = 0) {
      const rough = Math.max((high - low) / most, least);
      const unit = 10 ** Math.floor(Math.log10(rough));
      const gap = [1, 2, 5, 10].map((f) => f * unit).find((g) => g >= rough);
      const found = [];
      for (let i = Math.ceil(low / gap); i * gap <= high; i++) found.push(i * gap);
      return found;
    }

    function draw(selection) {
      if (!canvas.clientWidth) return;
      canvas.width = canvas.clientWidth * devicePixelRatio;
      canvas.height = HEIGHT * devicePixelRatio;
      const pen = canvas.getContext("2d");
      pen.scale(devicePixelRatio, devicePixelRatio);
      const each = pitch();
      let top = 0;
      for (let at = Math.max(first, 1); at < last; at++) top = Math.max(top, bar(at).at(-1));
      top ||= bar(first).at(-1) || 1;
      const up = (seconds) => FLOOR - Math.min(1, seconds / top) * (FLOOR - TOP);
      const box = (color, x, y, w, h) => ((pen.fillStyle = color), pen.fillRect(x, y, w, h));
      const label = (words, x, y, side) => {
        Object.assign(pen, { fillStyle: GREY, textAlign: side, font: "10.5px sans-serif" });
        pen.fillText(words, x, y);
      };
      for (const y of ticks(0, top, 4)) {
        box(`${GREY}38`, LEFT, up(y), canvas.clientWidth, 1);
        label(y ? duration(y) : "0", LEFT - 6, up(y) + 3.5, "right");
      }
      for (const step of ticks(first * width, Math.min(steps, last * width) - 1, 8, 1)) {
        const x = LEFT + ((step + 0.5) / width - first) * each;
        label(step.toLocaleString(), x, FLOOR + 14, "center");
      }
      // Where several bars share a pixel, the slowest is drawn.
      const stride = Math.ceil(1 / each);
      for (let at = first; at < last; at += stride) {
        let shown = bar(at);
        for (let next = at + 1; next < Math.min(last, at + stride); next++) {
          if (bar(next).at(-1) > shown.at(-1)) shown = bar(next);
        }
        const x = Math.round(LEFT + (at - first) * each);
        const w = Math.round(LEFT + (at + stride - first) * each) - x - (each > 5);
        let sum = 0;
        names.forEach((name, i) => {
          box(phases[name], x, up(sum + shown[i]), w, up(sum) - up(sum + shown[i]));
          sum += shown[i];
        });
        if (width > 1) box(GREY, x, up(shown.at(-1)), w, 1);
      }
      if (selection) {
        const [from, to] = selection;
        box(`${GREY}55`, LEFT + (from - first) * each, TOP, (to - from) * each, FLOOR - TOP);
      }
      holder.dataset.shown = `${first * width} ${Math.min(steps, last * width)}`;
    }

    const selected = (event) => [Math.min(dragged, barAt(event)), Math.max(dragged, barAt(event)) + 1];
    canvas.onpointerdown = (event) => {
      dragged = barAt(event);
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      const at = barAt(event);
      const end = Math.min(steps, (at + 1) * width) - 1;
      const which = width > 1 ? `Steps ${at * width} to ${end}` : `Step ${at}`;
      const slowed = width === 1 && sampled.includes(at) ? " (sampled, so slowed)" : "";
      const parts = names.map((name, i) => `${name} ${duration(bar(at)[i])}`);
      caption.textContent = `${which}${slowed}: ${parts.join(" · ")}`;
      if (dragged !== null) draw(selected(event));
    };
    canvas.onpointerup = (event) => {
      if (dragged !== null && dragged !== barAt(event)) [first, last] = selected(event);
      dragged = null;
      draw();
    };
    canvas.ondblclick = () => {
      [first, last] = [0, count];
      draw();
    };
    canvas.onpointerleave = () => (caption.textContent = hint);
    caption.textContent = hint;
    new ResizeObserver(() => draw()).observe(canvas);
  }

  const own = document.currentScript?.closest(".perfnb-explorer");
  for (const root of own ? [own] : document.querySelectorAll(".perfnb-explorer")) {
    if (root.perfnbReady) continue;
    root.perfnbReady = true;
    root.querySelectorAll("[data-table]").forEach(sortable);
    root.querySelectorAll("[data-icicle]").forEach(zoomable);
    root.querySelectorAll("[data-timeline]").forEach(timeline);
  }
})();
