"use strict";

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.closest("input, textarea, select")) {
    event.preventDefault();
    document.getElementById("find").focus();
  }
});

// A page that the browser has kept would bring back an edit that was abandoned.
addEventListener("pageshow", (event) => event.persisted && document.getElementById("editor")?.reset());

// The chosen action may be far down its list.
for (const row of document.querySelectorAll("tr[aria-current]")) {
  const list = row.closest(".scroll");
  list.scrollTop = row.offsetTop - list.clientHeight / 2;
}

const graph = document.querySelector(".graph");
if (graph) {
  const edges = [...graph.querySelectorAll("path")];
  const reach = (name, from, to, lit) => {
    for (const edge of edges.filter((path) => path.dataset[from] === name && !lit.has(path))) {
      lit.add(edge).add(edge.dataset[to]);
      reach(edge.dataset[to], from, to, lit);
    }
  };
  const light = (event) => {
    const name = event.target.closest("g")?.dataset.name;
    const lit = new Set([name]);
    reach(name, "from", "to", lit);
    reach(name, "to", "from", lit);
    for (const part of graph.querySelectorAll("path, g")) {
      part.classList.toggle("dim", name !== undefined && !lit.has(part.dataset.name ?? part));
    }
  };
  for (const type of ["mouseover", "mouseleave", "focusin"]) graph.addEventListener(type, light);
}

// A header's button sorts its table. Numbers sort as numbers, and whatever is none comes last.
function sortBy(header, direction) {
  const table = header.closest("table");
  const headers = [...table.tHead.rows[0].cells];
  const column = headers.slice(0, headers.indexOf(header) + 1).reduce((sum, cell) => sum + cell.colSpan, -1);
  const isNumber = header.classList.contains("n");
  const keyOf = (row) => {
    const text = row.cells[column]?.textContent.trim() ?? "";
    const number = parseFloat(text.replace(/^(≤|under) |,/g, ""));
    return isNumber && !Number.isNaN(number) ? [0, number] : [text ? 1 : 2, text];
  };
  const sign = direction === "ascending" ? 1 : -1;
  const rows = [...table.tBodies[0].rows].map((row) => [...keyOf(row), row]);
  rows.sort(([kind, a], [other, b]) => kind - other || sign * (kind ? a.localeCompare(b, "en", { numeric: true }) : a - b));
  table.tBodies[0].append(...rows.map((entry) => entry[2]));
  for (const cell of headers) cell.ariaSort = cell === header ? direction : null;
}

function makeSortable(root) {
  for (const header of root.querySelectorAll("thead th")) {
    const button = Object.assign(document.createElement("button"), { type: "button" });
    button.append(...header.childNodes);
    button.addEventListener("click", () => sortBy(header, header.ariaSort === "ascending" ? "descending" : "ascending"));
    header.append(button);
  }
}
makeSortable(document);

// A new section takes over the old one's order and focus. One whose text is selected says that it is paused.
const sources = new WeakMap();
function update(old, fresh) {
  const source = fresh.innerHTML;
  const isSelected = !getSelection().isCollapsed && getSelection().containsNode(old, true);
  old.classList.toggle("paused", isSelected);
  if (isSelected || sources.get(old) === source) return;
  sources.set(fresh, source);
  makeSortable(fresh);
  const twin = (selector, element) => {
    const alike = (root) => [...root.querySelectorAll(selector)].filter((other) => other.textContent === element.textContent);
    return alike(fresh)[alike(old).indexOf(element)];
  };
  for (const header of old.querySelectorAll("th[aria-sort]")) {
    if (twin("th", header)) sortBy(twin("th", header), header.ariaSort);
  }
  const focused = old.contains(document.activeElement) && twin("a, button", document.activeElement);
  old.replaceWith(fresh);
  if (focused) focused.focus({ preventScroll: true });
}

async function refresh(main) {
  if (!document.hidden) {
    const overdue = setTimeout(() => main.classList.add("stale"), 8000);
    const page = await fetch(location.href).then((response) => response.text()).catch(() => null);
    const fresh = page && new DOMParser().parseFromString(page, "text/html").querySelector("main");
    clearTimeout(overdue);
    main.classList.toggle("stale", !fresh);
    if (fresh && fresh.children.length !== main.children.length) {
      makeSortable(fresh);
      main.replaceChildren(...fresh.children);
    } else if (fresh) {
      [...fresh.children].forEach((part, place) => update(main.children[place], part));
    }
  }
  setTimeout(refresh, 2000, main);
}
for (const main of document.querySelectorAll("[data-live]")) setTimeout(refresh, 2000, main);
