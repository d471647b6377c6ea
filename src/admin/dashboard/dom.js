// Whatever comes from seawall is put in the page as text, never as markup.

const $ = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}
const code = (text) => element("code", "", text);
const badge = (tone, text) => element("span", `badge ${tone}`, text);
const note = (text) => element("p", "quiet", text);

function table(headings, rows, whenEmpty) {
  if (!rows.length) return note(whenEmpty);
  const row = (tag) => (cells) => element("tr", "", ...cells.map((cell) => element(tag, "", ...[cell].flat())));
  return element("table", "", ...(headings.length ? [row("th")(headings)] : []), ...rows.map(row("td")));
}

function show(id, ...nodes) {
  update($(id), element("div", "", ...nodes));
}

/** Replaces only what has changed, so that a selection in the rest survives and no figure is left old. */
function update(target, fresh) {
  const wanted = [...fresh.childNodes];
  for (const [index, node] of wanted.entries()) {
    const present = target.childNodes[index];
    if (!present) target.append(node);
    else if (present.cloneNode().isEqualNode(node.cloneNode())) update(present, node);
    else present.replaceWith(node);
  }
  while (target.childNodes.length > wanted.length) target.lastChild.remove();
}

function isSelected(target) {
  const selection = getSelection();
  return !selection.isCollapsed && target.contains(selection.anchorNode);
}

