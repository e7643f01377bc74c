// Modal dialogs. The browser keeps the focus inside one, and closes it on Escape.

import { h } from "./dom.js";

export function openDialog(title, ...content) {
  const dialog = h("dialog", { "aria-label": title }, h("h2", title), content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Resolves to whether the user went ahead. With no `action`, the dialog only tells. */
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
