// Makes elements. A string is only ever text, so nothing in a model can become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    // The Content-Security-Policy refuses the attribute, and allows this.
    else if (name === "style") Object.assign(element.style, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return replace(element, children);
}

/** Children may be nested in lists. Those that are null, false or empty are left out. */
export function replace(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** The focus moves to the new element that has the id of the one that had it. */
export function replaceKeepingFocus(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement.id;
  replace(element, children);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

/** `h("p.note", {id: "x"}, "text")`. The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** A sentence of our own, in which `backquotes` mark code. */
export function prose(text) {
  return text.split("`").map((piece, index) => (index % 2 ? h("code", piece) : piece));
}

/** A list of terms and values. A row with no value is left out. */
export function facts(rows) {
  const given = Object.entries(rows).filter(([, value]) => value);
  return h(
    "dl.facts",
    given.map(([term, value]) => [h("dt", term), h("dd", value)]),
  );
}

export const loading = () => h("p.loading", { role: "status" }, "Loading…");

/** Fills the page where there is nothing else to show. */
export function notice(title, text, ...actions) {
  return h("section.notice.card", h("h2", title), h("p", text), h("div.actions", actions));
}
