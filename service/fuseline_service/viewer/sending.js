// Sends an upload and follows its build, through any short loss of the connection.

import { deleteModel, getModel, listModels, pause, requireAdminKey, uploadModel } from "./api.js";
import { nameFiles } from "./messages.js";
import { refresh } from "./places.js";

const SEND_ATTEMPTS = 3; // a proxy that refuses a large body also looks like a lost connection
const [POLL_MS, RETRY_MS] = [300, 1000];

/**
 * Resolves to the version, once it is built. `parts` has the files by their role. `progress` has
 * `sent(share)`, `building(stage)` and `connected(whether)`.
 */
export async function sendUpload({ name, options, parts }, progress, signal) {
  const body = new FormData();
  body.append("name", name);
  if (options) body.append("options", options);
  for (const [role, files] of Object.entries(parts)) {
    for (const file of files) body.append(role, await readable(file));
  }
  await requireAdminKey({ signal }); // before the files go
  let model = await send(body, progress, signal);
  while (model.state === "building") {
    progress.building(model.stage);
    await pause(POLL_MS, signal);
    model = await patiently(() => getModel(name, model.version, { signal }), progress, signal);
  }
  if (model.state !== "failed") return model;
  // A version that never served is only in the way of the next attempt.
  if (model.version !== model.default_version)
    await deleteModel(name, model.version).catch(refresh);
  throw new Error(nameFiles(model.error, parts));
}

/** To the browser, a file that it can't read is one more network error. */
async function readable(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
    return file;
  } catch {
    throw new Error(`'${file.name}' has changed since you chose it; add it again`);
  }
}

/** If only the answer was lost, the service takes the second upload for the same version. */
async function send(body, progress, signal) {
  for (let attempt = 1; attempt <= SEND_ATTEMPTS; attempt++) {
    try {
      return await uploadModel(body, { signal, onProgress: progress.sent });
    } catch (error) {
      if (error.code !== "unreachable") throw error;
      await patiently(() => listModels({ signal }), progress, signal);
    }
  }
  throw new Error(
    `the connection broke ${SEND_ATTEMPTS} times while the files were sent;` +
      " they may be larger than the service or a proxy allows",
  );
}

async function patiently(request, progress, signal) {
  for (;;) {
    try {
      const answer = await request();
      progress.connected(true);
      return answer;
    } catch (error) {
      if (!error.temporary) throw error;
      progress.connected(false);
      await pause(RETRY_MS, signal);
    }
  }
}
