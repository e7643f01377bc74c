// The service's routes. Addresses are relative, so that a proxy may put them under a prefix.

import { askForKey, key } from "./key.js";

export class ApiError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

/** Unlike fetch, XMLHttpRequest tells how much of an upload has been sent. */
function exchange(method, path, { body, signal, onProgress }) {
  signal?.throwIfAborted();
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    const abort = () => request.abort();
    request.open(method, path);
    request.responseType = "json";
    if (key.value) request.setRequestHeader("Authorization", `Bearer ${key.value}`);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => resolve(request);
    request.onabort = () => reject(signal?.reason);
    request.onerror = () => reject(new ApiError("the service does not answer", "unreachable"));
    request.onloadend = () => signal?.removeEventListener("abort", abort);
    signal?.addEventListener("abort", abort);
    request.send(body);
  });
}

async function call(method, path, how = {}) {
  for (;;) {
    const { status, response } = await exchange(method, path, how);
    if (status < 300) return response;
    if (status === 401 && (await askForKey({ toRead: method === "GET" }))) continue;
    throw new ApiError(response?.error ?? `the service answered ${status}`, response?.code);
  }
}

const at = (name, version, tail = "") =>
  `models/${encodeURIComponent(name)}${tail}${version ? `?${new URLSearchParams({ version })}` : ""}`;

export const listModels = async (signal) => (await call("GET", "models", { signal })).models;
export const getModel = (name, version, signal) => call("GET", at(name, version), { signal });
export const getPlan = (name, version, signal) =>
  call("GET", at(name, version, "/plan"), { signal });
export const deleteModel = (name, version) => call("DELETE", at(name, version));

export async function uploadModel(body, signal, onProgress) {
  // No model can have this name, so nothing changes; but the key is asked for before the files go.
  await call("POST", "v2/repository/models/-/unload", { signal });
  return call("POST", "models?wait=false", { body, signal, onProgress });
}

/** Waits between two polls. */
export async function pause(ms, signal) {
  await new Promise((resolve) => setTimeout(resolve, ms));
  signal.throwIfAborted();
}
