// Shows the page that the address names and keeps it up to date, or says why it can't.

import { ApiError, pause } from "./api.js";
import { ignoreStrayDoubleClicks } from "./dialog.js";
import { h, loading, notice, replace } from "./dom.js";
import { explain } from "./messages.js";
import { ModelList } from "./model_list.js";
import { ModelPage } from "./model_page.js";
import { currentPlace, refresh } from "./places.js";
import { acceptDrops } from "./upload.js";

const POLL_MS = { building: 500, idle: 2000 };
const TROUBLES = {
  unauthorized: "This service needs a key",
  unreachable: "No connection",
  model_not_found: "No such model",
  version_not_found: "No such version",
};
const main = document.querySelector("main");
let visit = new AbortController();
let shownName = null;

async function show() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const { name, version } = currentPlace();
  document.title = `${name ?? "Models"} · Fuseline`;
  // Between two versions of one model, the menu stays, and so keeps the focus.
  if (name !== shownName) replace(main, loading());
  shownName = name;
  try {
    await follow(name, version, signal);
  } catch (error) {
    if (signal.aborted) return;
    replace(main, trouble(error, name));
    throw error;
  }
}

async function follow(name, version, signal) {
  let page, shown; // the last error, with its notice
  for (let background = false; ; background = true) {
    page ??= name ? new ModelPage(main, name, version) : new ModelList(main);
    try {
      await page.update({ signal, background });
    } catch (error) {
      if (signal.aborted || !(error instanceof ApiError)) throw error;
      if (error.message !== shown?.message)
        shown = { message: error.message, notice: trouble(error, name) };
      // A page may have drawn a part of itself over the notice before it failed again.
      if (!shown.notice.isConnected) replace(main, shown.notice);
      if (error.code === "unauthorized") return;
      page = null;
    }
    await pause(page?.building ? POLL_MS.building : POLL_MS.idle, signal);
  }
}

function trouble(error, name) {
  return notice(
    TROUBLES[error.code] ?? "Something went wrong",
    [explain(error.message), error.temporary && " This page keeps trying."],
    name && h("a.button", { href: "#/" }, "All models"),
    h(
      "button.primary",
      { onclick: refresh },
      error.code === "unauthorized" ? "Enter a key" : "Try again",
    ),
  );
}

addEventListener("hashchange", show);
ignoreStrayDoubleClicks();
acceptDrops();
show();
