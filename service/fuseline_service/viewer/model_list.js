// The first page: every model, kept up to date.

import { getModel, listModels } from "./api.js";
import { confirmDeletion } from "./changes.js";
import { h, notice, replaceKeepingFocus } from "./dom.js";
import { count, largestTiming, speedRatio } from "./format.js";
import { explain } from "./messages.js";
import { addressOf } from "./places.js";
import { stateBar, statePill, warnings } from "./status.js";
import { offerExample, offerFiles } from "./upload.js";

const COLUMNS = ["Model", "State", "Device", "On our kernels", "Speed-up", "Fallbacks"];

export class ModelList {
  constructor(main) {
    this.main = main;
  }

  async update(how) {
    const models = await listModels(how);
    for (const model of models) model.next = await nextVersion(model, how);
    how.signal.throwIfAborted();
    this.building = models.some((model) => (model.next ?? model).state === "building");
    if (this.shown !== JSON.stringify(models)) replaceKeepingFocus(this.main, page(models));
    this.shown = JSON.stringify(models);
  }
}

/** An upload that is newer than the version that serves. It may have been deleted meanwhile. */
function nextVersion({ name, version, versions }, how) {
  return versions.at(-1) > version ? getModel(name, versions.at(-1), how).catch(() => null) : null;
}

function page(models) {
  const upload = h(
    "button.primary",
    { id: "upload", onclick: () => offerFiles([]) },
    "Upload a model",
  );
  if (!models.length) {
    const invitation =
      "Drop an ONNX file anywhere on this page, with its data files. Fuseline fuses what it " +
      "recognises, verifies the result, and shows you what it did.";
    const example = h("button", { id: "example", onclick: offerExample }, "Try a tiny example");
    return [
      h("div.title", h("h1", "Models")),
      notice("No models yet", invitation, upload, example),
    ];
  }
  const head = h(
    "tr",
    COLUMNS.map((title) => h("th", { scope: "col" }, title)),
    h("td"),
  );
  return [
    h("div.title", h("h1", "Models"), h("div.actions", upload)),
    h("div.card", h("table.models", h("thead", head), h("tbody", models.map(row)))),
    h("p.hint", "Drop an ONNX file anywhere on this page to upload it, with its data files."),
  ];
}

function row(model) {
  const { name, counts, next } = model;
  const none = () => h("span.muted", "–");
  const timed = largestTiming(model);
  const [warning, ...others] = warnings(model);
  const cells = [
    [
      statePill(model),
      (model.stage || model.error) && h("small", model.stage ?? explain(model.error)),
      warning && h("small.caution", warning, others.length > 0 && ` (${others.length} more)`),
      next &&
        h(
          "small",
          h(
            "a",
            { href: addressOf(name, next.version) },
            `v${next.version} ${next.stage ?? next.state}`,
            next.state === "ready" && ", not the default",
          ),
        ),
    ],
    model.device,
    counts ? [count(counts.applied, "partition"), stateBar(counts)] : none(),
    timed ? h(timed.verdict === "faster" ? "strong" : "span", speedRatio(timed)) : none(),
    counts ? fallbacks(counts) : none(),
  ];
  const remove = {
    id: `delete-${name}`,
    "aria-label": `Delete ${name}`,
    onclick: () => confirmDeletion(name),
  };
  return h(
    "tr",
    h(
      "th",
      { scope: "row" },
      h("a", { id: `open-${name}`, href: addressOf(name) }, name),
      h("span.muted", ` v${model.version}`),
    ),
    cells.map((cell, index) => h("td", { "data-label": COLUMNS[index + 1] }, cell)),
    h("td", h("button.link", remove, "Delete")),
  );
}

function fallbacks({ fallback, unexpected_fallback: unexpected }) {
  if (!fallback) return h("span.muted", "none");
  const text = unexpected ? `${fallback}, ${unexpected} unexpected` : count(fallback, "fallback");
  return h("span.pill", { "data-tone": unexpected ? "unexpected" : "fallback" }, text);
}
