// The keys, each asked for when the service wants it, and kept until the tab closes.
// They leave the page only as the Authorization header: the one for reading may be the admin key.

import { ask } from "./dialog.js";
import { h, prose } from "./dom.js";

const ROLES = {
  read: {
    title: "Enter a key",
    need: "Viewing models needs the service's inference key (`--infer-key`) or its admin key.",
  },
  admin: {
    title: "Enter the admin key",
    need: "Changes need the admin key, set by `--admin-key` or printed at the first start.",
  },
};
const forget = document.getElementById("forget-key");
const item = (role) => `fuseline.${role}-key`;
const stored = (role) => sessionStorage.getItem(item(role));
let asking = null; // the key dialog that is open

export const keyFor = (role) => stored(role) ?? stored("read");

/** Inference needs a key exactly where reading does. */
export const inferenceNeedsKey = () => stored("read") !== null;

/** After the service has refused a key. Resolves to whether there is another to try. */
export async function replaceKey(role, refused) {
  while (asking) {
    const { role: asked, answer } = asking;
    if (!(await answer) && asked === role) return false;
  }
  if (keyFor(role) !== refused) return true;
  asking = { role, answer: askForKey(role).finally(() => (asking = null)) };
  return asking.answer;
}

async function askForKey(role) {
  const wasWrong = stored(role) !== null;
  sessionStorage.removeItem(item(role));
  const field = h("input", {
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "off",
    pattern: " *[!-~][ -~]*",
    title: "A key has only ASCII characters.",
  });
  const given = await ask(ROLES[role].title, "Continue", [
    h("p", prose(ROLES[role].need), " It is kept until this tab closes."),
    wasWrong && h("p.problem", { role: "alert" }, "The key that you gave does not allow this."),
    h("label.field", "Key", field),
  ]);
  if (given) sessionStorage.setItem(item(role), field.value.trim());
  forget.hidden = !keyFor("admin");
  return given;
}

forget.hidden = !keyFor("admin");
forget.addEventListener("click", () => {
  for (const role of Object.keys(ROLES)) sessionStorage.removeItem(item(role));
  location.reload();
});
