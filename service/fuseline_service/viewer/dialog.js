// Modal dialogs. The browser keeps the focus inside one, and closes it on Escape.

import { h } from "./dom.js";

export function openDialog(title, ...content) {
  const dialog = h("dialog", { "aria-label": title }, h("h2", title), content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Resolves to whether the user went ahead. With no `action`, the dialog only informs. */
export function ask(title, action, content, tone = "primary") {
  const leave = h(
    "button",
    { type: "button", onclick: () => dialog.close() },
    action ? "Cancel" : "Close",
  );
  const proceed = action && h(`button.${tone}`, { value: "yes" }, action);
  const dialog = openDialog(
    title,
    h("form", { method: "dialog" }, content, h("div.actions", leave, proceed)),
  );
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"));
  });
}

/** The first click may put another button under the pointer, which the second must not press. */
export function ignoreStrayDoubleClicks() {
  let first;
  const guard = (event) => {
    if (event.detail === 1) first = event.target;
    if (event.detail < 2 || event.target === first) return;
    event.preventDefault();
    event.stopPropagation();
  };
  for (const type of ["mousedown", "click"]) addEventListener(type, guard, { capture: true });
}
