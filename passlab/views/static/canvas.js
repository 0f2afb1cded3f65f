// Pans and zooms the graph inside `pane`, and walks it with the keyboard.

const LEGIBLE_SCALE = 0.8;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

function centreOf(element) {
  const { left, top, width, height } = element.getBoundingClientRect();
  return [left + width / 2, top + height / 2];
}

class Canvas {
  constructor(pane, ask) {
    Object.assign(this, { pane, ask, x: 0, y: 0, scale: 1, isPlaced: false });
    pane.addEventListener("pointerdown", (event) => this.drag(event));
    pane.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    pane.addEventListener("keydown", (event) => this.key(event));
    pane.addEventListener("click", (event) => this.click(event, "select"));
    pane.addEventListener("dblclick", (event) => this.click(event, "toggle"));
    // A notebook builds its outputs before it shows them, and they have no size until then.
    new ResizeObserver(() => (this.isPlaced ? this.reveal() : this.start())).observe(pane);
  }

  get graph() {
    return this.pane.querySelector(":scope > .pl-graph");
  }

  get selected() {
    return this.graph?.querySelector(".pl-selected");
  }

  find(key) {
    return this.graph?.querySelector(`[data-key="${CSS.escape(key)}"]`);
  }

  move(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale });
    this.graph.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

  fit(smallest = 0) {
    const [width, height] = ["width", "height"].map((side) => this.graph[side].baseVal.value);
    const [roomX, roomY] = [this.pane.clientWidth, this.pane.clientHeight];
    const whole = Math.min(1.1, (roomX - 16) / width, (roomY - 16) / height);
    const scale = whole >= smallest * 0.85 ? whole : Math.max(smallest, Math.min(1, roomX / width));
    this.move((roomX - width * scale) / 2, Math.max(8, (roomY - height * scale) / 2), scale);
  }

  // Shows all of a new graph if it stays legible, and otherwise its top or its selection.
  start() {
    this.isPlaced = Boolean(this.graph && this.pane.clientWidth);
    if (!this.isPlaced) return;
    this.fit(LEGIBLE_SCALE);
    const boxes = [...this.graph.querySelectorAll(".pl-box")];
    const higher = (a, b) => (centreOf(b)[1] < centreOf(a)[1] ? b : a);
    this.reveal(this.selected ?? (boxes.length && boxes.reduce(higher)));
  }

  // Pans, if it must, so that a box is in sight.
  reveal(element = this.selected) {
    if (!element) return;
    const box = element.getBoundingClientRect();
    const room = this.pane.getBoundingClientRect();
    const shift = (low, high, min, max) => {
      if (low >= min && high <= max) return 0;
      return high - low > max - min ? min + 16 - low : (min + max - low - high) / 2;
    };
    this.move(
      this.x + shift(box.left, box.right, room.left, room.right),
      this.y + shift(box.top, box.bottom, room.top, room.bottom),
    );
  }

  // Swaps the graph. The box with this key, if both graphs have it, stays where it is.
  replace(swap, key) {
    const before = key && this.isPlaced && this.find(key)?.getBoundingClientRect();
    swap();
    const after = before && this.find(key);
    if (!after) return this.start();
    this.move(this.x, this.y);
    const now = after.getBoundingClientRect();
    const across = before.left + before.width / 2 - now.left - now.width / 2;
    this.move(this.x + across, this.y + before.top - now.top);
  }

  zoom(factor, [pageX, pageY] = centreOf(this.pane)) {
    const room = this.pane.getBoundingClientRect();
    const [x, y] = [pageX - room.left, pageY - room.top];
    const scale = Math.min(4, Math.max(0.03, this.scale * factor));
    const ratio = scale / this.scale;
    this.move(x - (x - this.x) * ratio, y - (y - this.y) * ratio, scale);
  }

  // The wheel scrolls the notebook until the graph has been clicked.
  wheel(event) {
    const zooms = event.ctrlKey || event.metaKey;
    if (!this.graph || !(zooms || this.pane.matches(":focus, .pl-file *"))) return;
    event.preventDefault();
    if (zooms) this.zoom(Math.exp(-event.deltaY / 300), [event.clientX, event.clientY]);
    else this.move(this.x - event.deltaX, this.y - event.deltaY);
  }

  drag(down) {
    if (!this.graph || down.button) return;
    const [x, y] = [this.x - down.clientX, this.y - down.clientY];
    const done = new AbortController();
    const follow = ({ clientX, clientY }) => {
      this.wasDragged ||= Math.hypot(clientX - down.clientX, clientY - down.clientY) > 4;
      if (this.wasDragged && this.graph) this.move(x + clientX, y + clientY);
    };
    this.wasDragged = false;
    addEventListener("pointermove", follow, { signal: done.signal });
    for (const end of ["pointerup", "pointercancel"]) {
      addEventListener(end, () => done.abort(), { signal: done.signal });
    }
  }

  click(event, action) {
    if (this.wasDragged || !this.graph?.querySelector("[data-key]")) return;
    // The first click of two may open the side panel, and move another box under the pointer.
    if (event.detail < 2) this.clicked = event.target.closest("[data-key]")?.dataset.key ?? "";
    if (action === "toggle" ? this.clicked : event.detail < 2) this.ask(action, this.clicked);
    event.stopPropagation();
  }

  key(event) {
    if (!this.graph || event.ctrlKey || event.metaKey || event.altKey) return;
    const key = this.selected?.dataset.key;
    const actions = {
      "+": () => this.zoom(1.25),
      "=": () => this.zoom(1.25),
      "-": () => this.zoom(0.8),
      0: () => this.fit(),
      Enter: () => key && this.ask("toggle", key),
      Escape: () => key && this.ask("select", ""),
    };
    const direction = DIRECTIONS[event.key];
    if (!direction && !actions[event.key]) return;
    event.preventDefault();
    if (direction) this.step(direction);
    else actions[event.key]();
  }

  // Selects the nearest box in a direction, or pans a graph that has nothing to select.
  step([dx, dy]) {
    const boxes = [...this.graph.querySelectorAll(".pl-box[data-key]")];
    if (!boxes.length) return this.move(this.x - 60 * dx, this.y - 60 * dy);
    if (!this.selected) return this.ask("select", boxes[0].dataset.key);
    const [fromX, fromY] = centreOf(this.selected);
    const cost = (box) => {
      const [x, y] = centreOf(box);
      const along = (x - fromX) * dx + (y - fromY) * dy;
      const across = Math.abs((x - fromX) * dy + (y - fromY) * dx);
      return along > 4 ? along + (dx ? 3 : 0.6) * across : Infinity;
    };
    const best = boxes.reduce((a, b) => (cost(b) < cost(a) ? b : a));
    if (cost(best) < Infinity) this.ask("select", best.dataset.key);
  }
}
