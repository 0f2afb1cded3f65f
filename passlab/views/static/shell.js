// The frame around every view. It shows panes of HTML that Python made, and reports clicks.

const PANES = ["bar", "left", "top", "main", "right", "foot"];
const SKELETON = `
  <div class="pl-bar"></div>
  <div class="pl-progress" role="progressbar" aria-label="Working"></div>
  <div class="pl-problem" role="alert"></div>
  <div class="pl-body">
    <div class="pl-left"></div>
    <div class="pl-middle">
      <div class="pl-top"></div>
      <div class="pl-stage">
        <div class="pl-main" tabindex="0" role="group" aria-label="Picture"></div>
        <div class="pl-hits"></div>
        <div class="pl-zoom">
          <button class="pl-action" aria-label="Zoom in">+</button>
          <button class="pl-action" aria-label="Zoom out">−</button>
          <button class="pl-action" aria-label="Show all">Fit</button>
        </div>
      </div>
      <div class="pl-foot"></div>
    </div>
    <div class="pl-right" aria-live="polite"></div>
  </div>`;

// What tells a control from the others, so that it keeps the focus when its pane is replaced.
function identity(control) {
  const { className, ariaLabel, dataset } = control;
  return dataset.id ?? ariaLabel ?? `${className} ${dataset.do} ${dataset.with}`;
}

class Shell {
  // `send(action, argument)` must lead to one call of `update`.
  constructor(parent, send) {
    this.root = element("div", { className: "passlab pl-shell", innerHTML: SKELETON });
    this.root.dataset.lmSuppressShortcuts = "true"; // Else JupyterLab takes the keys.
    Object.assign(this, { send, panes: {}, queue: [], isWaiting: false });
    const ask = (action, argument) => this.ask(action, argument);
    this.canvas = new Canvas(this.part("main"), ask);
    attachSearch(this.root, this.part("hits"), () => this.panes.index ?? [], ask);
    this.listen(ask);
    parent.append(this.root);
  }

  part(name) {
    return this.root.querySelector(`.pl-${name}`);
  }

  listen(ask) {
    const [zoomIn, zoomOut, fit] = this.part("zoom").children;
    zoomIn.onclick = () => this.canvas.zoom(1.25);
    zoomOut.onclick = () => this.canvas.zoom(0.8);
    fit.onclick = () => this.canvas.fit();
    this.root.addEventListener("click", ({ target }) => {
      const button = target.closest("button[data-do]");
      if (button) ask(button.dataset.do, button.dataset.with);
    });
    this.root.addEventListener("input", ({ target }) => {
      if (target.type === "range") ask(target.dataset.do, target.value);
      if (target.type === "checkbox") ask(target.checked ? "enable" : "disable", target.dataset.with);
    });
    this.root.addEventListener("keydown", (event) => {
      const row = event.target.closest(".pl-left > button, .pl-hits > button");
      const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!row || !offset) return;
      const rows = [...row.parentElement.querySelectorAll(":scope > button")];
      rows[rows.indexOf(row) + offset]?.focus();
      event.preventDefault();
    });
  }

  // One request is out at a time. Of the steps that pile up while scrubbing, only the last is sent.
  ask(action, argument = "") {
    if (action === "step" && this.queue.at(-1)?.[0] === action) this.queue.pop();
    this.queue.push([action, argument]);
    if (!this.isWaiting) this.sendNext();
  }

  sendNext() {
    const request = this.queue.shift();
    this.isWaiting = Boolean(request);
    this.root.ariaBusy = String(this.isWaiting);
    if (request) this.send(...request);
  }

  update(panes, problem = "") {
    const changed = PANES.filter((name) => name in panes && panes[name] !== this.panes[name]);
    const focused = this.root.contains(document.activeElement) && document.activeElement;
    const anchor = (panes.selected ?? this.panes.selected)?.[0];
    Object.assign(this.panes, panes);
    this.part("problem").textContent = problem;
    for (const name of changed.filter((name) => name !== "main")) this.fill(name);
    const scrolled = focused?.type === "checkbox" && this.part("sheet")?.scrollTop;
    if (changed.includes("main")) this.canvas.replace(() => this.fill("main"), anchor);
    else this.markSelection();
    if (scrolled) this.part("sheet").scrollTop = scrolled;
    this.canvas.reveal();
    const slider = this.root.querySelector("input[type=range]");
    if (slider && !this.queue.length) slider.value = this.panes.position;
    if (focused && !focused.isConnected) this.refocus(identity(focused));
    this.keepInSight(this.part("left").querySelector("[aria-current], .pl-selected"));
    this.sendNext();
  }

  fill(name) {
    this.part(name).innerHTML = this.panes[name] ?? "";
    if (name === "right") this.part(name).scrollTop = 0;
    if (name === "main") this.markSelection();
  }

  markSelection() {
    const keys = new Set(this.panes.selected);
    for (const each of this.root.querySelectorAll("[data-key]")) {
      each.classList.toggle("pl-selected", keys.has(each.dataset.key));
    }
  }

  refocus(wanted) {
    const controls = [...this.root.querySelectorAll("button, input")];
    const control = controls.find((each) => identity(each) === wanted) ?? this.part("main");
    control.focus({ preventScroll: true });
  }

  // Unlike scrollIntoView, this leaves the notebook where it is.
  keepInSight(row) {
    const list = this.part("left");
    const top = row && row.offsetTop - list.scrollTop;
    if (row && (top < 0 || top + row.offsetHeight > list.clientHeight)) {
      list.scrollTop = row.offsetTop - list.clientHeight / 2;
    }
  }
}
