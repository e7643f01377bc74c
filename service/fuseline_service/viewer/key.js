// The key, which is asked for when the service wants one, and kept until the tab closes.

import { ask } from "./dialog.js";
import { h, prose } from "./dom.js";

const [VALUE, GUARDS_READS] = ["fuseline.key", "fuseline.key-guards-reads"];
const forget = document.getElementById("forget-key");

export const key = {
  get value() {
    return sessionStorage.getItem(VALUE);
  },
  /** Inference needs a key exactly where reading does. */
  get guardsReads() {
    return sessionStorage.getItem(GUARDS_READS) !== null;
  },
};

/** Resolves to whether a key was given. */
export async function askForKey({ toRead }) {
  const field = h("input", {
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "off",
    pattern: "[ -~]+",
    title: "A key has only ASCII characters.",
  });
  const need = toRead
    ? "Reading needs the key that the service has as `--infer-key`, or its admin key."
    : "Changes need the key that the service has as `--admin-key`, or printed at its first start.";
  const given = await ask(toRead ? "Enter a key" : "Enter the admin key", "Continue", [
    h("p", prose(need), " It is kept until this tab closes."),
    key.value && h("p.problem", { role: "alert" }, "The key that you gave does not allow this."),
    h("label.field", "Key", field),
  ]);
  if (!given) return false;
  sessionStorage.setItem(VALUE, field.value.trim());
  if (toRead) sessionStorage.setItem(GUARDS_READS, "");
  forget.hidden = false;
  return true;
}

forget.hidden = !key.value;
forget.addEventListener("click", () => {
  for (const item of [VALUE, GUARDS_READS]) sessionStorage.removeItem(item);
  location.reload();
});
