// Connects a shell to the answers that an exported file holds.

const bytes = Uint8Array.from(atob(document.getElementById("answers").text), (c) => c.charCodeAt());
const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
const { answers, pool } = await new Response(unpacked).json();

const shell = new Shell(document.body, (action, argument) => {
  const answer = answers[`${action}:${argument}`];
  if (!answer) {
    const isNode = action === "toggle";
    return shell.update({}, isNode ? "" : "This needs a running notebook.");
  }
  // An answer with a bar is a whole page, and the others change only what they name.
  const panes = "bar" in answer ? Object.fromEntries([...PANES, "selected"].map((n) => [n, null])) : {};
  for (const [name, place] of Object.entries(answer)) panes[name] = pool[place];
  if (action === "select" && shell.canvas.find(argument)) delete panes.main;
  shell.update(panes);
});
shell.root.classList.add("pl-live");
shell.ask("open");
