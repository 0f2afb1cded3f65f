// Connects a shell to the kernel. Until the kernel answers, the still picture stays in its place.

function render({ model, el }) {
  const shell = new Shell(el, (action, argument) => model.send({ action, argument }));
  const hideStill = element("style");
  shell.root.append(hideStill);
  const receive = ({ panes, problem, still }) => {
    hideStill.textContent = `.${still} { display: none; }`;
    shell.root.classList.add("pl-live");
    shell.update(panes, problem);
  };
  model.on("msg:custom", receive);
  shell.ask("open");
  return () => model.off("msg:custom", receive);
}

export default { render };
