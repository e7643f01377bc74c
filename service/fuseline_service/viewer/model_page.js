// One version of a model: its plan, or how its build is going.

import { getModel, getPlan, pause } from "./api.js";
import { confirmDeletion } from "./deletion.js";
import { h, notice, replace } from "./dom.js";
import { sentence } from "./format.js";
import { navigate } from "./places.js";
import { calling } from "./plan/calling.js";
import { Drawing } from "./plan/drawing.js";
import { findings } from "./plan/findings.js";
import { provenance, summary } from "./plan/summary.js";
import { stageList, statePill } from "./status.js";
import { offerFiles } from "./upload.js";

export async function showModel(main, name, version, signal) {
  let model = await getModel(name, version, signal);
  const again = () => getModel(name, model.version, signal);
  if (model.state === "building") {
    const progress = h("section.card.padded");
    replace(main, title(model), progress);
    for (let shown; model.state === "building"; model = await again()) {
      if (model.stage !== shown) replace(progress, stageList((shown = model.stage)));
      await pause(500, signal);
    }
  }
  if (model.state === "failed") {
    const retry = h("button.primary", { onclick: () => offerFiles([]) }, "Upload again");
    replace(main, title(model), notice("This version can't serve", sentence(model.error), retry));
    return;
  }
  const plan = await getPlan(name, model.version, signal);
  if (!model.inputs) model = await again(); // asking for the plan has built it for this machine
  const drawing = new Drawing(plan, signal);
  replace(
    main,
    title(model, plan),
    summary(plan),
    findings(plan, (id) => drawing.reveal(id)),
    drawing.element,
    model.inputs && calling(model, plan),
    provenance(model, plan),
  );
}

function title(model, plan) {
  const several = model.versions.length > 1;
  const label = (n) => `version ${n}${several && n === model.default_version ? " (default)" : ""}`;
  const versions = h(
    "select",
    { "aria-label": "Version", onchange: (event) => navigate(model.name, event.target.value) },
    model.versions.map((n) => h("option", { value: n, selected: n === model.version }, label(n))),
  );
  return h(
    "div.title",
    h("h1", model.name),
    statePill(model),
    h(
      "span.muted",
      several ? versions : label(model.version),
      ` · ${plan?.target ?? model.device}`,
    ),
    h(
      "div.actions",
      several &&
        h("button", { onclick: () => confirmDeletion(model, model.version) }, "Delete version"),
      h("button", { onclick: () => confirmDeletion(model) }, "Delete model"),
    ),
  );
}
