// One version of a model: its plan, or how its build is going.

import { getModel, getPlan } from "./api.js";
import { confirmDefault, confirmDeletion } from "./changes.js";
import { h, loading, notice, replace, replaceKeepingFocus } from "./dom.js";
import { explain } from "./messages.js";
import { navigate } from "./places.js";
import { calling } from "./plan/calling.js";
import { Drawing } from "./plan/drawing.js";
import { findings } from "./plan/findings.js";
import { placement } from "./plan/placement.js";
import { provenance, suggestion, summary } from "./plan/summary.js";
import { trying } from "./plan/trying.js";
import { stageList, statePill, warnings } from "./status.js";
import { offerFiles } from "./upload.js";

/** The head and the body are each drawn again only when what they show has changed. */
export class ModelPage {
  head = h("div.contents");
  body = h("div.contents", loading());

  /** With no `version`, the page follows the default one. */
  constructor(main, name, version) {
    Object.assign(this, { main, name, version });
  }

  async update(how) {
    const model = await getModel(this.name, this.version, how);
    const { version, state, stage, error } = model;
    const shown = JSON.stringify([version, state, stage, error, version === model.default_version]);
    this.building = state === "building";
    if (shown === this.shownBody) return this.drawHead(model);

    this.plan = null;
    replace(this.body, state === "ready" ? loading() : withoutPlan(model));
    this.drawHead(model);
    if (state === "ready") await this.drawPlan(model, how);
    this.shownBody = shown;
  }

  drawHead(model) {
    const shown = JSON.stringify([model, this.plan?.target]);
    if (shown === this.shownHead) return;
    this.shownHead = shown;
    const items = warnings(model).map((text) => h("li", text));
    const head = [title(model, this.plan), h("ul.warning", { "aria-label": "Warnings" }, items)];
    if (this.head.isConnected) replaceKeepingFocus(this.head, head);
    else replaceKeepingFocus(this.main, replace(this.head, head), this.body);
  }

  async drawPlan(model, how) {
    const plan = await getPlan(this.name, model.version, how);
    // Asking for the plan has built it for this machine.
    if (!model.inputs) model = await getModel(this.name, model.version, how);
    const drawing = new Drawing(plan, how.signal);
    const reveal = (id) => drawing.reveal(id);
    replace(
      this.body,
      summary(plan),
      suggestion(plan),
      trying(model, plan),
      findings(plan, reveal),
      placement(plan, reveal),
      drawing.element,
      model.inputs && calling(model, plan),
      provenance(model, plan),
    );
    this.plan = plan;
    this.drawHead(model);
  }
}

function withoutPlan({ name, state, stage, error }) {
  if (state === "building") return h("section.card.padded", stageList(stage));
  if (state === "unloaded") {
    return notice("This model is unloaded", "It serves again once you make a version the default.");
  }
  const retry = h("button.primary", { onclick: () => offerFiles([], name) }, "Upload again");
  return notice("This version can't serve", explain(error), retry);
}

function title(model, plan) {
  const { name, version, state } = model;
  const several = model.versions.length > 1;
  const label = (n) => `version ${n}${several && n === model.default_version ? " (default)" : ""}`;
  const versions = h(
    "select",
    {
      id: "version",
      "aria-label": "Version",
      onchange: (event) => navigate(name, event.target.value),
    },
    model.versions.map((n) => h("option", { value: n, selected: n === version }, label(n))),
  );
  const action = (id, text, onclick) => h("button", { id, onclick }, text);
  const canTakeOver =
    state === "unloaded" || (state === "ready" && version !== model.default_version);
  return h(
    "div.title",
    h("h1", name),
    statePill(model),
    h("span.muted", several ? versions : label(version), ` · ${plan?.target ?? model.device}`),
    h(
      "div.actions",
      canTakeOver && action("make-default", "Make default", () => confirmDefault(name, version)),
      several && action("delete-version", "Delete version", () => confirmDeletion(name, version)),
      action("delete-model", "Delete model", () => confirmDeletion(name)),
    ),
  );
}
