// Cells are filled through textContent only: a name from a checkpoint is never markup.

const TYPING_PAUSE_MS = 120;
const FEW_ROWS = 4; // these need no search box
const SEARCH_HELP = "Rows with every word. For one column: rank=17, name:mlp, bytes>1MB";
const MARKED_COLUMNS = ["severity", "verdict"];

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function render({ model, el }) {
  keepListening(model);
  const change = (values) => {
    model.set(values);
    model.save_changes();
  };
  const view = () => ({ columns: [], ...model.get("view") }); // empty until the first page comes

  let typing;
  const search = element("input", { type: "search", placeholder: "Search, or column=value", ariaLabel: "Search the table", title: SEARCH_HELP });
  search.oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(() => change({ query: search.value }), TYPING_PAUSE_MS);
  };
  const pager = (textContent, ariaLabel, page) =>
    element("button", { textContent, ariaLabel, title: ariaLabel, onclick: () => change({ page: page() }) });
  const back = [pager("«", "First page", () => 0), pager("‹", "Previous page", () => view().page - 1)];
  const forth = [pager("›", "Next page", () => view().page + 1), pager("»", "Last page", () => view().pages - 1)];
  const caption = element("span", { className: "ckptlab-caption" });
  const status = element("span", { className: "ckptlab-rows", role: "status" });
  const table = element("table");
  el.classList.add("ckptlab-table");
  el.append(
    element("div", { className: "ckptlab-toolbar" }, search, caption, status, element("span", {}, ...back, ...forth)),
    element("div", { className: "ckptlab-scroll" }, table),
  );

  const alignment = (column) => (column.numeric ? "ckptlab-number" : "");
  const heading = (column) => {
    const sorted = model.get("sort_by") === column.name;
    const descending = model.get("descending");
    // Ascending, then descending, then the frame's own order.
    const next = { sort_by: sorted && descending ? "" : column.name, descending: sorted && !descending };
    const button = element("button", { textContent: column.name, onclick: () => change(next) });
    const ariaSort = sorted ? (descending ? "descending" : "ascending") : "none";
    return element("th", { className: alignment(column), scope: "col", ariaSort }, button);
  };
  const cell = (column, row) => {
    const text = column.cells[row];
    const td = element("td", { className: alignment(column), textContent: text, title: column.exact[row] || text });
    td.dataset.column = column.name;
    if (column.name === "file") td.replaceChildren(element("bdi", {}, text)); // cut at its start: see the style sheet
    if (MARKED_COLUMNS.includes(column.name)) td.dataset.mark = text;
    return td;
  };
  const tickBox = (position, label) => {
    const others = () => model.get("ticked").filter((one) => one !== position);
    const box = element("input", { type: "checkbox", ariaLabel: `Tick ${label}`, checked: model.get("ticked").includes(position) });
    box.onchange = () => change({ ticked: box.checked ? [...others(), position] : others() });
    return element("td", { className: "ckptlab-tick", onclick: (event) => event.stopPropagation() }, element("label", {}, box));
  };
  const line = (_, row) => {
    const { columns, rows, picked, edition } = view();
    const tr = element("tr", {}, ...columns.map((column) => cell(column, row)));
    if (!rows) return tr;
    tr.firstChild.replaceChildren(element("button", { textContent: columns[0].cells[row] || "unknown" })); // for the keyboard
    if (model.get("has_ticks")) tr.prepend(tickBox(rows[row], `${columns[0].name} ${columns[0].cells[row]}`));
    return Object.assign(tr, {
      className: "ckptlab-pickable",
      ariaCurrent: String(rows[row] === picked),
      onclick: () => model.send({ row: rows[row], edition }),
    });
  };

  const draw = () => {
    const { columns, page, pages } = view();
    const focused = [...table.querySelectorAll("button, input")].indexOf(document.activeElement);
    const rows = (columns[0]?.cells ?? []).map(line);
    const headings = [...(model.get("has_ticks") ? [element("th")] : []), ...columns.map(heading)];
    table.replaceChildren(element("thead", {}, element("tr", {}, ...headings)), element("tbody", {}, ...rows));
    table.querySelectorAll("button, input")[focused]?.focus();
    status.textContent = view().status;
    caption.textContent = model.get("caption");
    for (const button of back) button.disabled = page === 0;
    for (const button of forth) button.disabled = page === pages - 1;
    el.classList.toggle("ckptlab-short", pages === 1 && rows.length <= FEW_ROWS && !search.value);
  };
  const showQuery = () => {
    if (document.activeElement !== search) search.value = model.get("query");
  };
  model.on("change:query", showQuery);
  showQuery();
  model.on("change:view change:ticked change:caption change:sort_by change:descending", draw);
  draw();
}

export default { render };
