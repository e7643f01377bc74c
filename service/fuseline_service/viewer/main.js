// Shows the page that the address names, or why it can't.

import { ApiError } from "./api.js";
import { h, notice, replace } from "./dom.js";
import { sentence } from "./format.js";
import { showModelList } from "./model_list.js";
import { showModel } from "./model_page.js";
import { currentPlace, refresh } from "./places.js";
import { acceptDrops } from "./upload.js";

const TROUBLES = {
  unauthorized: "This service needs a key",
  unreachable: "No connection",
  model_not_found: "No such model",
  version_not_found: "No such version",
};
const main = document.querySelector("main");
let visit = new AbortController();

async function show() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const { name, version } = currentPlace();
  document.title = `${name ?? "Models"} · Fuseline`;
  replace(main, h("p.loading", { role: "status" }, "Loading…"));
  try {
    await (name ? showModel(main, name, version, signal) : showModelList(main, signal));
  } catch (error) {
    if (signal.aborted) return;
    replace(main, trouble(error, name));
    if (!(error instanceof ApiError)) throw error;
  }
}

function trouble(error, name) {
  return notice(
    TROUBLES[error.code] ?? "Something went wrong",
    sentence(error.message),
    name && h("a.button", { href: "#/" }, "All models"),
    h(
      "button.primary",
      { onclick: refresh },
      error.code === "unauthorized" ? "Enter a key" : "Try again",
    ),
  );
}

addEventListener("hashchange", show);
acceptDrops();
show();
