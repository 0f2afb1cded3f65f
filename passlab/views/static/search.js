// The search box. `index()` gives a [key, operator] for each node, and a key is "n:" and a name.

const MAX_HITS = 50;

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function attachSearch(root, list, index, ask) {
  const isBox = (target) => target.matches("input[type=search]");
  const close = () => list.replaceChildren();

  function hit([key, operator]) {
    const name = element("span", { className: "pl-muted" }, key.slice(2));
    const row = element("button", { className: "pl-row" }, element("b", {}, operator), name);
    row.addEventListener("click", () => {
      close();
      root.querySelector(".pl-main").focus({ preventScroll: true });
      ask("select", key);
    });
    return row;
  }

  root.addEventListener("input", ({ target }) => {
    if (!isBox(target)) return;
    const words = target.value.toLowerCase().split(/\s+/).filter(Boolean);
    if (!words.length) return close();
    const hits = index().filter(([key, operator]) => {
      const text = `${operator} ${key.slice(2)}`.toLowerCase();
      return words.every((word) => text.includes(word));
    });
    const isExact = ([, operator]) => words.includes(operator.toLowerCase());
    hits.sort((a, b) => isExact(b) - isExact(a));
    const count = element("p", { className: "pl-muted" }, `${hits.length.toLocaleString()} found`);
    list.replaceChildren(count, ...hits.slice(0, MAX_HITS).map(hit));
  });

  root.addEventListener("keydown", (event) => {
    if (event.key === "Escape") close();
    if (!isBox(event.target)) return;
    if (event.key === "Enter") list.querySelector("button")?.click();
    if (event.key === "ArrowDown") list.querySelector("button")?.focus();
    if (["Enter", "ArrowDown"].includes(event.key)) event.preventDefault();
  });

  root.addEventListener("pointerdown", ({ target }) => list.contains(target) || close());
}
