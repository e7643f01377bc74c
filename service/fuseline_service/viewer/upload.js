// The upload dialog: choose files, send them, and follow the build.

import { deleteModel, getModel, pause, uploadModel } from "./api.js";
import { openDialog } from "./dialog.js";
import { h, replace } from "./dom.js";
import { bytes, sentence } from "./format.js";
import { navigate, refresh } from "./places.js";
import { stageList } from "./status.js";

let current = null;

export function offerFiles(files) {
  current ??= new Upload();
  current.add(files);
}

export async function offerExample() {
  offerFiles([new File([await (await fetch("viewer/example.onnx")).blob()], "example.onnx")]);
}

export function acceptDrops() {
  const highlight = (on) => document.body.classList.toggle("dropping", on);
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    highlight(true);
  });
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false));
  addEventListener("drop", (event) => {
    highlight(false);
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    offerFiles(event.dataTransfer.files);
  });
}

/** The part of an upload that each file is, by its name. A lone file is the model. */
function roleOf(file, files) {
  if (/\.(npz|json)$/i.test(file.name)) return "sample";
  return /\.onnx$/i.test(file.name) || files.size === 1 ? "model" : "data";
}

function nameFor(file) {
  const stem = file.name.replace(/\.[^.]*$/, "");
  return stem
    .replace(/[^\w.-]+/g, "-")
    .replace(/^[_.-]+/, "")
    .slice(0, 128);
}

class Upload {
  files = new Map();
  left = new AbortController();
  list = h("ul.files");
  problem = h("p.problem", { role: "alert" });
  name = h("input", { required: true, spellcheck: "false" });
  options = h("input.mono", { placeholder: '{"tuning": "off"}', spellcheck: "false" });
  submit = h("button.primary", "Upload");
  progress = h("div.stack", { hidden: true });

  constructor() {
    const picker = h("input", { type: "file", multiple: true, hidden: true });
    picker.addEventListener("change", () => {
      this.add(picker.files);
      picker.value = "";
    });
    const choose = h(
      "button.link",
      { type: "button", onclick: () => picker.click() },
      "choose them",
    );
    this.form = h(
      "form",
      { onsubmit: (event) => this.send(event) },
      h("p.drop-zone", "Drop the model and its data files here, or ", choose, picker),
      this.list,
      h(
        "label.field",
        "Name",
        this.name,
        h("small", "A name in use gets a new version, which serves once it is ready."),
      ),
      h("label.field", "Options, as JSON (optional)", this.options),
      this.problem,
      h("div.actions", this.closer("Cancel"), this.submit),
    );
    this.dialog = openDialog("Upload a model", this.form, this.progress);
    this.dialog.addEventListener("close", () => {
      this.left.abort();
      current = null;
      if (this.building) refresh();
    });
  }

  closer(label) {
    return h("button", { type: "button", onclick: () => this.dialog.close() }, label);
  }

  add(files) {
    if (this.form.hidden) return;
    for (const file of files) this.files.set(file.name, file);
    const all = [...this.files.values()];
    const models = all.filter((file) => roleOf(file, this.files) === "model");
    replace(
      this.list,
      all.map((file) => this.entry(file)),
    );
    if (this.name.value === (this.suggested ?? "")) {
      this.name.value = this.suggested = models.length ? nameFor(models[0]) : "";
    }
    this.submit.disabled = models.length !== 1;
    const fault = models.length ? "Upload one model at a time." : "Add the model's .onnx file.";
    replace(this.problem, all.length > 0 && this.submit.disabled && fault);
    if (all.length) this.name.focus();
  }

  entry(file) {
    const onclick = () => this.files.delete(file.name) && this.add([]);
    return h(
      "li",
      h("code", file.name),
      h("span.muted", `${roleOf(file, this.files)} · ${bytes(file.size)}`),
      h("button.link", { type: "button", "aria-label": `Remove ${file.name}`, onclick }, "Remove"),
    );
  }

  async send(event) {
    event.preventDefault();
    const body = new FormData();
    body.append("name", this.name.value);
    if (this.options.value.trim()) body.append("options", this.options.value);
    for (const file of this.files.values()) body.append(roleOf(file, this.files), file);
    [this.form.hidden, this.progress.hidden] = [true, false];
    try {
      const model = await this.build(body);
      this.dialog.close();
      navigate(model.name, model.version === model.default_version ? null : model.version);
    } catch (error) {
      // The form is as it was, so the user can add a missing file or mend an option.
      [this.form.hidden, this.progress.hidden] = [false, true];
      replace(this.problem, sentence(error.message));
      this.submit.focus();
    }
  }

  async build(body) {
    const { signal } = this.left;
    const [stages, closer] = [h("div", stageList("uploading")), this.closer("Cancel")];
    replace(this.progress, stages, h("div.actions", closer));
    closer.focus();
    const sent = (share) => replace(stages, stageList("uploading", `${Math.floor(share * 100)}%`));
    let model = await uploadModel(body, signal, sent);
    closer.textContent = "Continue in the background";
    this.building = true;
    for (
      let shown;
      model.state === "building";
      model = await getModel(model.name, model.version, signal)
    ) {
      if (model.stage !== shown) replace(stages, stageList((shown = model.stage)));
      await pause(300, signal);
    }
    this.building = false;
    if (model.state !== "failed") return model;
    // A version that never served is only in the way of the next attempt.
    if (model.version !== model.default_version)
      await deleteModel(model.name, model.version).catch(refresh);
    throw new Error(model.error);
  }
}
