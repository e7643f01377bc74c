// Deleting a model or one of its versions, once the user has confirmed it.

import { deleteModel } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { count, sentence } from "./format.js";
import { navigate } from "./places.js";

export async function confirmDeletion(model, version = null) {
  const title = version ? `Delete version ${version} of ${model.name}?` : `Delete ${model.name}?`;
  const loss = version
    ? "This version"
    : `The model, with its ${count(model.versions.length, "version")},`;
  const warning = h("p", `${loss} stops serving, and its files are removed. This can't be undone.`);
  if (!(await ask(title, "Delete", warning, "danger"))) return;
  try {
    await deleteModel(model.name, version);
    navigate(version ? model.name : null);
  } catch (error) {
    await ask("Nothing was deleted", null, h("p.problem", sentence(error.message)));
  }
}
