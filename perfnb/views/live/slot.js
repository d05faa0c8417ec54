// Puts a view into its slot, and follows the widgets that feed it. slot.py is the other half.

// Calls `leave(true)` when the widget's kernel restarts or dies, and `leave(false)` when the
// notebook's tab is closed. Returns a function that ends the watch.
function watchKernel(model, leave) {
  const kernel = model.widget_manager?.kernel;
  const onStatus = (_, status) => /restarting|dead/.test(status) && leave(true);
  const onDisposed = () => leave(false);
  kernel?.statusChanged?.connect(onStatus);
  kernel?.disposed?.connect(onDisposed);
  model.on("comm_live_update", () => leave(true)); // all that Notebook 6 tells
  return () => {
    kernel?.statusChanged?.disconnect(onStatus);
    kernel?.disposed?.disconnect(onDisposed);
  };
}

// `create(model)` makes the view from the slot's first widget, or returns null to show none:
//   root          its element
//   placed(note)  root is on the page; `note` is undefined if that is not in this frame
//   follow(model) is given each widget of the slot, the first one included
//   end(isLost)   its last widget has closed, or the kernel is lost
//   discard()     it has ended, and is no longer on the page
function inSlot(create) {
  const slots = (globalThis.perfnbSlots ??= new Map());

  function open(key, view) {
    const observer = new MutationObserver(place);
    const slot = { view, place, widgets: 0, output: null };
    let note = null;

    // The note may be drawn after the widget has opened, and again after a clear_output.
    function place() {
      const { root } = view;
      if (!root.isConnected && slot.widgets === 0) {
        observer.disconnect();
        slots.delete(key);
        return view.discard?.();
      }
      if (root.isConnected && note?.isConnected) return;
      note = document.getElementsByClassName(key)[0]?.lastElementChild;
      if (!root.isConnected && note) note.before(root);
      if (!root.isConnected && slot.output?.isConnected) slot.output.append(root);
      if (root.isConnected) view.placed(note);
    }

    observer.observe(document.body, { childList: true, subtree: true });
    return slots.set(key, slot).get(key);
  }

  return {
    initialize({ model }) {
      const key = model.get("slot");
      const view = slots.get(key)?.view ?? create(model);
      if (!view) return;
      const slot = slots.get(key) ?? open(key, view);
      let isOpen = true;

      function leave(isLost) {
        if (!isOpen) return;
        isOpen = false;
        unwatch();
        if (--slot.widgets === 0) view.end(isLost);
        slot.place();
      }

      const unwatch = watchKernel(model, leave);
      slot.widgets += 1;
      view.follow(model);
      slot.place();
      return () => leave(false);
    },

    render({ model, el }) {
      const slot = slots.get(model.get("slot"));
      if (!slot) return;
      slot.output = el;
      slot.place();
    },
  };
}
