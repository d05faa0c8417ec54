// Gives each piece of code a Copy button, and each offered cell a button that puts it below.
// It needs no kernel and no other output's script, and it never runs a cell.
(() => {
  const STYLE = `font:11px system-ui,sans-serif;color:inherit;background:transparent;cursor:pointer;
    border:1px solid rgba(133,139,148,0.5);border-radius:4px;padding:1px 7px;margin-left:6px;
    white-space:nowrap;user-select:none`;

  // A sandboxed frame, or a page served over plain HTTP, has no navigator.clipboard to write to.
  async function copy(text) {
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
      event.stopImmediatePropagation();
    };
    window.addEventListener("copy", supply, true);
    const copied = document.execCommand("copy");
    window.removeEventListener("copy", supply, true);
    if (!copied) await navigator.clipboard.writeText(text);
    return "Copied";
  }

  // JupyterLab and Notebook 7 run the command that a clicked element names.
  function command(near, name, args = {}) {
    const link = near.appendChild(document.createElement("span"));
    link.dataset.commandlinkerCommand = name;
    link.dataset.commandlinkerArgs = JSON.stringify(args);
    link.click();
    link.remove();
  }

  async function putInLab(near, text) {
    const notebook = near.closest(".jp-Notebook");
    const before = new Set(notebook.querySelectorAll(".jp-Cell"));
    command(near, "notebook:insert-cell-below");
    // The text goes to the active cell, so wait until that is the new one, with an empty editor.
    for (let tries = 0; tries < 600; tries++) {
      await new Promise((resolve) => setTimeout(resolve, 50));
      const active = notebook.querySelector(".jp-Cell.jp-mod-active");
      if (!before.has(active) && active?.querySelector(".cm-content")?.textContent === "") {
        command(active, "notebook:replace-selection", { text });
        return "Added";
      }
    }
    throw new Error("no cell was inserted");
  }

  function putInClassic(near, text) {
    const { notebook } = window.Jupyter;
    const index = notebook.get_cells().findIndex((cell) => cell.element[0].contains(near));
    notebook.insert_cell_below("code", index).set_text(text);
    notebook.select(index + 1).scroll_to_cell(index + 1);
    return "Added";
  }

  function putter(piece) {
    if (piece.closest(".jp-Cell") && document.getElementById("jupyter-config-data")) return putInLab;
    return piece.closest(".code_cell") && window.Jupyter?.notebook ? putInClassic : null;
  }

  function button(label, act, code) {
    const made = Object.assign(document.createElement("button"), { textContent: label });
    made.style.cssText = STYLE;
    made.onclick = async () => {
      made.disabled = true;
      try {
        made.textContent = await act();
      } catch {
        getSelection().selectAllChildren(code);
        made.textContent = "Selected; copy it by hand";
      }
      made.disabled = false;
      setTimeout(() => (made.textContent = label), 2000);
    };
    return made;
  }

  function equip(piece) {
    if (piece.perfnbReady) return;
    piece.perfnbReady = true;
    const code = piece.querySelector("[data-text]");
    const buttons = [button("Copy", () => copy(code.textContent), code)];
    const { cell } = piece.dataset;
    const put = putter(piece);
    if (cell && put) buttons.unshift(button("Put the cell below", () => put(piece, cell), code));
    else if (cell?.includes("\n")) buttons.unshift(button("Copy the cell", () => copy(cell), code));
    piece.querySelector("[data-buttons]").replaceChildren(...buttons);
  }

  // Some front ends run a script apart from its output. A comparison redraws its warnings.
  const own = document.currentScript?.closest("[data-has-code]");
  for (const root of own ? [own] : document.querySelectorAll("[data-has-code]")) {
    if (root.perfnbCode) continue;
    const equipAll = () => root.querySelectorAll("[data-code]").forEach(equip);
    root.perfnbCode = new MutationObserver(equipAll);
    root.perfnbCode.observe(root, { childList: true, subtree: true });
    equipAll();
  }
})();
