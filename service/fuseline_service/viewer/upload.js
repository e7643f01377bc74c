// The upload dialog: choose files, send them, and follow the build.

import { listModels } from "./api.js";
import { openDialog } from "./dialog.js";
import { h, prose, replace } from "./dom.js";
import { chosenFolder, droppedFolders, filesFor, isCompanion, modelsIn } from "./folders.js";
import { bytes, count } from "./format.js";
import { explain } from "./messages.js";
import { navigate, refresh } from "./places.js";
import { sendUpload } from "./sending.js";
import { stageList } from "./status.js";

const NO_CONNECTION =
  "The service does not answer. A build that has begun goes on, and this dialog keeps trying.";
const noModel = (folder) =>
  prose(`'${folder}' holds no ONNX file. Export one with \`optimum-cli export onnx\`.`);
let current = null;

/** With no `name`, the model's file suggests one. */
export function offerFiles(files, name = "") {
  current ??= new Upload(name);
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
  addEventListener("drop", async (event) => {
    highlight(false);
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    const files = [...event.dataTransfer.files];
    const folders = await droppedFolders(event.dataTransfer);
    offerFiles(files.filter((file) => !folders.some(({ name }) => name === file.name)));
    for (const folder of folders) current.addFolder(folder);
  });
}

/** The part of an upload that each file is, by its name. A lone file is the model. */
function roleOf(file, files) {
  if (isCompanion(file.name)) return "file";
  if (/\.(npz|json)$/i.test(file.name)) return "sample";
  return /\.onnx$/i.test(file.name) || files.size === 1 ? "model" : "data";
}

function nameFor(stem) {
  return stem
    .replace(/[^\w.-]+/g, "-")
    .replace(/^[_.-]+/, "")
    .slice(0, 128);
}

function takenBy({ name, versions, default_version: current }) {
  const effect = current ? `replaces version ${current} for its callers` : "becomes its default";
  const model = `'${name}' already exists, with ${count(versions.length, "version")}`;
  return `The model ${model}. This upload ${effect} once it is ready.`;
}

function chooser(text, attributes, take) {
  const picker = h("input", { type: "file", hidden: true, ...attributes });
  picker.addEventListener("change", () => {
    take(picker.files);
    picker.value = "";
  });
  return [h("button.link", { type: "button", onclick: () => picker.click() }, text), picker];
}

class Upload {
  files = new Map();
  models = [];
  taken = h("p.warning", { role: "status" });
  choice = h("div.contents");
  list = h("ul.files");
  problem = h("p.problem", { role: "alert" });
  name = h("input", { required: true, spellcheck: "false", oninput: () => this.checkName() });
  options = h("input.mono", { placeholder: '{"tuning": "off"}', spellcheck: "false" });
  // A double click is one press, so it can't get past the warning that its first half brought up.
  submit = h("button.primary", { onclick: (event) => event.detail > 1 && event.preventDefault() });
  progress = h("div.stack.progress", { hidden: true, tabindex: -1 });

  constructor(name) {
    this.name.value = name;
    const choose = [
      chooser("choose files", { multiple: true }, (files) => this.add(files)),
      " or ",
      chooser("a folder", { webkitdirectory: true }, (files) => this.addFolder(chosenFolder(files))),
    ];
    const cancel = h("button", { type: "button", onclick: () => this.dialog.close() }, "Cancel");
    this.form = h(
      "form",
      { onsubmit: (event) => this.send(event) },
      h("p.drop-zone", "Drop a model's files or an exporter's folder here, or ", choose),
      this.choice,
      this.list,
      h("label.field", "Name", this.name),
      this.taken,
      h("label.field", "Options, as JSON (optional)", this.options),
      this.problem,
      h("div.actions", cancel, this.submit),
    );
    this.dialog = openDialog("Upload a model", this.form, this.progress);
    this.dialog.addEventListener("cancel", (event) => {
      if (!this.form.hidden || this.building) return;
      event.preventDefault(); // Escape then acts as the Cancel button does
      this.leave();
    });
    this.dialog.addEventListener("close", () => {
      this.attempt?.abort();
      current = null;
      if (this.building) refresh();
    });
    this.fetchModels({ background: true }).catch(() => {}); // `send` fetches them again
  }

  async fetchModels(how) {
    this.models = await listModels(how);
    this.checkName();
  }

  checkName() {
    const model = this.models.find(({ name }) => name === this.name.value.trim());
    replace(this.taken, model && takenBy(model));
    replace(this.submit, model ? "Upload a new version" : "Upload");
  }

  /** A folder with no model holds data files or companion files of the model that is listed. */
  addFolder(folder) {
    if (this.form.hidden) return;
    const models = modelsIn(folder);
    if (!models.length) {
      if (!this.files.size) return replace(this.problem, noModel(folder.name));
      const named = ([path, file]) => new File([file], `${folder.name}/${path}`);
      return this.add([...folder.files].map(named));
    }
    const take = (model) => {
      this.files.clear();
      this.add(filesFor(folder, model));
    };
    const menu = h(
      "select",
      { onchange: () => take(menu.value) },
      models.map((path) => h("option", path)),
    );
    replace(this.choice, models.length > 1 && h("label.field", "ONNX file", menu));
    this.folderName = folder.name;
    take(models[0]);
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
      const stem = models[0] && (this.folderName ?? models[0].name.replace(/\.[^.]*$/, ""));
      this.name.value = this.suggested = nameFor(stem ?? "");
    }
    this.checkName();
    this.submit.disabled = models.length !== 1;
    const fault = models.length
      ? `Upload one model at a time, not ${models.map((file) => `'${file.name}'`).join(" and ")}.`
      : "Add the model's .onnx file.";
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
    if (this.attempt) return;
    const { signal } = (this.attempt = new AbortController());
    try {
      // A name may have been taken since the dialog opened, and the user must see that first.
      const warned = this.taken.hasChildNodes();
      await this.fetchModels({ signal });
      if (!warned && this.taken.hasChildNodes()) return;
      const upload = {
        name: this.name.value.trim(),
        options: this.options.value.trim(),
        parts: Object.groupBy(this.files.values(), (file) => roleOf(file, this.files)),
      };
      const model = await sendUpload(upload, this.showProgress(), signal);
      this.dialog.close();
      navigate(model.name, model.version === model.default_version ? null : model.version);
    } catch (error) {
      if (!this.dialog.open) return;
      // The form is as it was, so the user can add a missing file or mend an option.
      [this.form.hidden, this.progress.hidden] = [false, true];
      replace(this.progress);
      replace(this.problem, explain(error.message));
      this.submit.focus();
    } finally {
      [this.attempt, this.building] = [null, false];
    }
  }

  showProgress() {
    const stages = h("div", stageList("uploading"));
    const connection = h("p.warning", { role: "status" });
    const leave = h("button", { onclick: () => this.leave() }, "Cancel");
    replace(this.progress, stages, connection, h("div.actions", leave));
    [this.form.hidden, this.progress.hidden] = [true, false];
    this.progress.focus(); // not the button, which a second Enter would press
    this.sentAll = false;
    let shown;
    return {
      sent: (share) => {
        this.sentAll ||= share === 1;
        replace(stages, stageList("uploading", `${Math.floor(share * 100)}%`));
      },
      building: (stage) => {
        if (!this.building) replace(leave, "Continue in the background");
        this.building = true;
        if (stage !== shown) replace(stages, stageList((shown = stage)));
      },
      connected: (whether) => replace(connection, !whether && NO_CONNECTION),
    };
  }

  leave() {
    if (this.building) return this.dialog.close();
    const late = this.sentAll ? ", but the files had been sent, so the service may build them" : "";
    this.attempt.abort(new Error(`you cancelled the upload${late}`));
  }
}
