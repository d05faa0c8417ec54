// Helpers for the views' scripts. scripts.py puts this file before each one that uses it.

const GREY = "#858b94";
const RULE = "rgba(133,139,148,0.3)";
const FIELD = `font:inherit;color:inherit;background:transparent;border:1px solid ${RULE};
  border-radius:4px;padding:2px 6px;`;

function gunzip(bytes) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

function fromBase64(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

// Loads BokehJS once per page and key. It attaches itself to `this`, so a private object keeps it
// apart from the user's own Bokeh.
function bokehFor(key, gzippedCode) {
  const loaded = (globalThis.perfnbBokeh ??= new Map());
  const load = async () => {
    const scope = {};
    new Function(await gunzip(await gzippedCode())).call(scope);
    return scope.Bokeh;
  };
  if (!loaded.has(key)) loaded.set(key, load()).get(key).catch(() => loaded.delete(key));
  return loaded.get(key);
}

// Bokeh keeps every document alive until it is removed from this list.
function discardPlot({ documents }, view) {
  const { document } = view.model;
  document.clear();
  view.remove();
  documents.splice(documents.indexOf(document) >>> 0, 1);
}

// Strings among the children become text, never markup.
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function labelled(...children) {
  const style = "display:inline-flex;align-items:center;gap:5px;white-space:nowrap;margin:0";
  return make("label", { style }, ...children);
}

function button(text, onclick) {
  return make("button", { style: `${FIELD}cursor:pointer`, onclick }, text);
}

function bar(...children) {
  const style = "display:flex;flex-wrap:wrap;align-items:center;gap:6px 14px;margin:4px 0";
  return make("div", { style }, ...children);
}

// Notebook 6 and VS Code run a copy of the script elsewhere, so the original is found by its mark.
function launch(start, data, library, mark) {
  const marked = [...document.querySelectorAll(`script[data-perfnb="${mark}"]`)];
  const own = document.currentScript;
  const script = marked.includes(own) ? own : marked.find((one) => !one.ran);
  const root = Object.assign(script, { ran: true }).parentElement;
  const part = (name) => root.querySelector(`[data-part="${name}"]`);
  gunzip(fromBase64(data))
    .then((json) => start(root, part, JSON.parse(json), library))
    .catch((error) => console.error("perfnb: the view did not start", error));
}
