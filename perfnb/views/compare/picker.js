// The table of runs. It sends the ticked ids to the kernel, which replaces the output below it.

const COLUMNS = {
  name: "name",
  id: "id",
  status: "status",
  started: "started",
  what: "job",
  steps: "steps",
  wall: "wall",
  throughput: "samples",
  best_val_accuracy: "val accuracy",
};
const TEXT_COLUMNS = 5;
const MOST_ROWS = 200;

// Runs of one name are one group, unless that would leave nothing to compare.
function sidesOf(runs, baseline, together) {
  const byName = together && new Set(runs.map((run) => run.name)).size > 1;
  const sides = new Map();
  for (const run of [...runs].reverse()) {
    const key = byName ? run.name : run.id;
    sides.set(key, [...(sides.get(key) ?? []), run]);
  }
  const holds = (side) => Number(side.some((run) => run.id === baseline));
  return [...sides.values()].sort((a, b) => holds(b) - holds(a));
}

function command(sides, runs) {
  const words = sides.map((side) => {
    const { name } = side[0];
    const named = runs.filter((run) => run.name === name && run.status === "finished");
    const whole = named.length === side.length && named.every((run) => side.includes(run));
    if (!whole || /^-|'/.test(name)) return side.map((run) => run.id).join(",");
    return /^[\w.=,-]+$/.test(name) ? name : `'${name}'`;
  });
  return `%perfnb compare ${words.join(" ")}`;
}

// Only the page that ran the cell gets its new outputs. On any other, the table would not change
// the view below it, so there is none.
function picker(model) {
  if (!model.get("is_new")) return null;
  const root = make("div", { innerHTML: model.get("frame") });
  const [runs, first] = [model.get("runs"), model.get("sides")];
  const ticked = new Set(first.flat());
  let baseline = first[0][0];
  let [turn, timer, note] = [0, 0, undefined];

  const filter = make("input", { type: "search", placeholder: "Filter runs", ariaLabel: "Filter" });
  filter.style.cssText = `${FIELD}width:200px`;
  const together = make("input", { type: "checkbox", checked: true });
  const count = make("span", { style: `color:${GREY}` });
  const line = make("code", { style: `background:${RULE};padding:1px 4px;font-size:11px` });
  const status = make("span", { className: "perfnb-status", style: "color:#ee8a2b" });
  const body = make("tbody");
  const marks = new Map();

  const sides = () =>
    sidesOf(runs.filter((run) => ticked.has(run.id)), baseline, together.checked);

  function matching() {
    const words = filter.value.toLowerCase().split(/\s+/);
    const about = (run) => [run.name, run.id, run.status, run.started, run.what].join(" ");
    return runs.filter((run) => words.every((word) => about(run).toLowerCase().includes(word)));
  }

  function row(tag, cells, style = "") {
    const made = cells.map((cell, at) => {
      const align = at < 2 ? "center;width:1%" : at < 2 + TEXT_COLUMNS ? "left" : "right";
      const rules = `padding:2px 6px;border-bottom:1px solid ${RULE};white-space:nowrap;${style}`;
      const fit = `max-width:260px;overflow:hidden;text-overflow:ellipsis;text-align:${align}`;
      return make(tag, { style: `${rules};${fit}` }, cell);
    });
    return make("tr", { style: "background:transparent" }, ...made);
  }

  function mark() {
    const [base = []] = sides();
    for (const [run, [box, radio]] of marks) {
      box.checked = ticked.has(run.id);
      radio.checked = base.includes(run);
    }
    const found = matching().length;
    const cut = found > MOST_ROWS ? `the newest ${MOST_ROWS} of ` : "";
    count.textContent = `${cut}${found.toLocaleString("en")} runs, ${ticked.size} ticked`;
    line.textContent = command(sides(), runs);
  }

  function list() {
    marks.clear();
    const rows = matching().slice(0, MOST_ROWS).map((run) => {
      const box = make("input", { type: "checkbox", ariaLabel: `Compare ${run.id}` });
      const radio = make("input", { type: "radio", ariaLabel: `Baseline ${run.id}` });
      box.onchange = () => changed(box.checked ? ticked.add(run.id) : ticked.delete(run.id));
      radio.onchange = () => changed(ticked.add((baseline = run.id)));
      marks.set(run, [box, radio]);
      return row("td", [box, radio, ...Object.keys(COLUMNS).map((key) => run[key])]);
    });
    body.replaceChildren(...rows);
    mark();
  }

  function send() {
    status.textContent = "Waiting for the kernel…";
    model.send({ turn: ++turn, sides: sides().map((side) => side.map((run) => run.id)) });
  }

  function onReply(reply) {
    if (reply.turn === turn) status.textContent = reply.error ?? "";
  }

  function changed() {
    mark();
    clearTimeout(timer);
    if (ticked.size) timer = setTimeout(send, 250);
    else status.textContent = "Tick the runs to compare; the view below is of the last choice.";
  }

  filter.oninput = list;
  together.onchange = changed;
  const tickShown = () => changed([...marks.keys()].forEach((run) => ticked.add(run.id)));
  const titles = ["", "baseline", ...Object.values(COLUMNS)];
  const headings = row("th", titles, `color:${GREY};font-weight:normal`);
  const style = "width:100%;margin:0;border-collapse:collapse;table-layout:auto;font-size:12px";
  const table = make("table", { style }, make("tbody", {}, headings), body);
  root.firstElementChild.append(
    bar(
      filter,
      button("Tick all shown", tickShown),
      button("Clear", () => changed(ticked.clear())),
      labelled(together, "group by name"),
      count,
    ),
    make("div", { style: "max-height:230px;overflow:auto" }, table),
    bar(line, status),
  );
  list();
  model.on("msg:custom", onReply);

  function end() {
    clearTimeout(timer);
    root.replaceChildren();
    if (note) note.hidden = false;
  }

  function placed(found) {
    note ??= found;
    // A second note means that the outputs were built anew, as when the cell is moved.
    if (found && found !== note) end();
    else if (note && root.hasChildNodes()) note.hidden = true;
  }

  return { root, placed, end, follow() {} };
}

export default inSlot(picker);
