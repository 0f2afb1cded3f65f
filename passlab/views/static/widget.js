// Connects a shell to the kernel. Until the kernel answers, the still picture stays in its place.

function render({ model, el }) {
  const shell = new Shell(el, (action, argument) => model.send({ action, argument }));
  const hideStill = element("style");
  shell.root.append(hideStill);
  const receive = ({ panes, problem, still }) => {
    // A copy of this notebook that is open beside it has the same still, and no widget.
    const beside = `.jp-OutputArea:has(.pl-live) .${still}, .${still}:not(.jp-OutputArea *)`;
    hideStill.textContent = `${beside} { display: none; }`;
    shell.root.classList.add("pl-live");
    shell.update(panes, problem);
  };
  model.on("msg:custom", receive);
  shell.ask("open");
  return () => model.off("msg:custom", receive);
}

export default { render };
