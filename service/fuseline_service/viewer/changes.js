// Deleting a model or a version, and switching the default, once the user has confirmed it.

import { deleteModel, getModel, requireAdminKey, setDefaultVersion } from "./api.js";
import { ask, openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { explain } from "./messages.js";
import { navigate } from "./places.js";

let busy = false;

export const confirmDeletion = (name, version = null) =>
  change("Nothing was deleted", async () => {
    const title = version ? `Delete version ${version} of ${name}?` : `Delete ${name}?`;
    const describe = (model) =>
      `${loss(model, version)} stops serving, and its files are removed. This can't be undone.`;
    if (!(await confirmed(name, version, title, "Delete", describe, "danger"))) return;
    await deleteModel(name, version);
    navigate(version ? name : null);
  });

function loss({ versions, default_version: current }, version) {
  if (!version) return `The model, with its ${count(versions.length, "version")},`;
  if (versions.length === 1) return "This version, the model's only one,";
  return version === current ? "This version, which is the default," : "This version";
}

export const confirmDefault = (name, version) =>
  change("The default was not changed", async () => {
    const title = `Make version ${version} the default of ${name}?`;
    const describe = ({ default_version: current }) =>
      `Requests that name no version will go to version ${version}` +
      (current && current !== version ? `, in place of version ${current}.` : ".");
    if (!(await confirmed(name, version, title, "Make default", describe))) return;
    const status = h("p", { role: "status" }, "It takes over once its workers are warm.");
    const waiting = openDialog(`Loading version ${version}`, status);
    await setDefaultVersion(name, version).finally(() => waiting.close());
    navigate(name);
  });

/** Asks again if the model has changed meanwhile, so that the user agrees to what will happen. */
async function confirmed(name, version, title, action, describe, tone) {
  const state = (model) => JSON.stringify([model.versions, model.default_version]);
  let [model, note] = [await getModel(name, version), null];
  while (await ask(title, action, [note, h("p", describe(model))], tone)) {
    await requireAdminKey();
    const agreed = state(model);
    model = await getModel(name, version);
    if (state(model) === agreed) return true;
    note = h("p.warning", { role: "alert" }, "The model's versions changed while this was open.");
  }
  return false;
}

/** Makes one change at a time, and tells the user if it fails. */
async function change(failure, steps) {
  if (busy) return;
  busy = true;
  try {
    await steps();
  } catch (error) {
    const title = error.code === "unreachable" ? "The change was not confirmed" : failure;
    ask(title, null, h("p.problem", explain(error.message)));
  } finally {
    busy = false;
  }
}
