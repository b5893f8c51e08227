// What the explorer needs of the page around it. It draws nothing.

// Jupyter would take Enter, the arrows and letters for its own shortcuts, even on a button.
function keepKeys({ target }) {
  target.closest?.(".ckptlab")?.setAttribute("data-lm-suppress-shortcuts", "true");
}

// By selection, since navigator.clipboard is missing on a page served over plain HTTP.
function copyCode({ target }) {
  if (!target.matches?.(".ckptlab-code button")) return;
  getSelection().selectAllChildren(target.closest(".ckptlab-code").querySelector("pre"));
  if (document.execCommand("copy")) target.textContent = "Copied";
}

// A box sends its text on "change", which the browser would raise only after Enter had submitted the form.
function sendText({ key, target }) {
  if (key === "Enter" && target.matches?.(".ckptlab .widget-text input")) {
    target.dispatchEvent(new Event("change", { bubbles: true }));
  }
}

// Any change to a box, such as its mark, makes ipywidgets write back the text that was last sent, over what is being typed.
function keepTyping({ target }) {
  if (!target.matches?.(".ckptlab :is(.widget-text input, textarea)") || Object.hasOwn(target, "value")) return;
  const { get, set } = Object.getOwnPropertyDescriptor(Object.getPrototypeOf(target), "value");
  let sent = target.value;
  target.addEventListener("change", () => (sent = target.value));
  Object.defineProperty(target, "value", {
    get,
    set(text) {
      if (text !== sent || document.activeElement !== target) set.call(target, (sent = text));
    },
  });
}

// After a click or Enter, keeps the nearest thing that it changed in view, until the user does something else.
const ASKING = ".jupyter-button, .lm-TabBar-tab, select, .ckptlab-pickable, .ckptlab-clickable, input[type=text]";
let watcher;

function followResult({ type, key, target }) {
  watcher?.disconnect();
  const control = target.closest?.(ASKING);
  const section = control?.closest(".ckptlab-tab, .ckptlab-header, .ckptlab .widget-tab");
  if (!section || (type === "keydown" ? key !== "Enter" : type === "wheel" || control.matches("input"))) return;
  const top = (node) => node.getBoundingClientRect().top - section.getBoundingClientRect().top;
  const origin = top(control);
  const distance = (node) => Math.max(top(node) - origin, origin - top(node) - node.offsetHeight, 0);
  const results = new Set();
  const reveal = () => {
    const shown = [...results].filter((node) => node.offsetHeight).sort((a, b) => distance(a) - distance(b));
    shown[0]?.scrollIntoView({ block: "nearest" });
  };
  const sizes = new ResizeObserver(reveal);
  const changes = new MutationObserver((records) => {
    for (const { target, addedNodes } of records) {
      const isNotice = addedNodes[0]?.matches?.(".ckptlab-notice:not(.ckptlab-busy)");
      const result = isNotice ? target.closest(".widget-html") : target.matches(".ckptlab-stale") && target;
      if (!result) continue;
      results.add(result);
      sizes.observe(result);
    }
  });
  changes.observe(section, { subtree: true, childList: true, attributeFilter: ["class"] });
  watcher = { disconnect: () => [sizes, changes].forEach((one) => one.disconnect()) };
}

function render({ el }) {
  el.style.display = "none";
  const removal = new AbortController();
  document.addEventListener("focusin", keepKeys, { signal: removal.signal });
  document.addEventListener("focusin", keepTyping, { signal: removal.signal });
  document.addEventListener("click", copyCode, { signal: removal.signal });
  document.addEventListener("keydown", sendText, { signal: removal.signal, capture: true });
  for (const type of ["pointerdown", "keydown", "wheel"]) {
    document.addEventListener(type, followResult, { signal: removal.signal, capture: true, passive: true });
  }
  return () => removal.abort();
}

export default { render };
