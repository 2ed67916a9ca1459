"use strict";

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.closest("input, textarea, select")) {
    event.preventDefault();
    document.getElementById("find").focus();
  }
});

// The chosen action may be far down its list.
for (const row of document.querySelectorAll("tr[aria-current]")) {
  const list = row.closest(".scroll");
  list.scrollTop = row.offsetTop - list.clientHeight / 2;
}

const graph = document.querySelector(".graph");
if (graph) {
  const edges = [...graph.querySelectorAll("path")];
  const reach = (name, from, to, lit) => {
    for (const edge of edges.filter((one) => one.dataset[from] === name && !lit.has(one))) {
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

// Only sections that changed are replaced, and never the one that the user is in.
async function refresh(main) {
  if (!document.hidden) {
    const page = await fetch(location.href).then((response) => response.text()).catch(() => null);
    const fresh = page && new DOMParser().parseFromString(page, "text/html").querySelector("main");
    main.classList.toggle("stale", !fresh);
    if (fresh && fresh.children.length !== main.children.length) {
      main.replaceChildren(...fresh.children);
    } else if (fresh) {
      [...fresh.children].forEach((part, place) => {
        const old = main.children[place];
        const inUse = old.contains(document.activeElement) || (!getSelection().isCollapsed && getSelection().containsNode(old, true));
        if (!inUse && !old.isEqualNode(part)) old.replaceWith(part);
      });
    }
  }
  setTimeout(refresh, 2000, main);
}
for (const main of document.querySelectorAll("[data-live]")) setTimeout(refresh, 2000, main);
