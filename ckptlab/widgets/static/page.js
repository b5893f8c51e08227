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

function render({ el }) {
  el.style.display = "none";
  const removal = new AbortController();
  document.addEventListener("focusin", keepKeys, { signal: removal.signal });
  document.addEventListener("click", copyCode, { signal: removal.signal });
  document.addEventListener("keydown", sendText, { signal: removal.signal, capture: true });
  return () => removal.abort();
}

export default { render };
