// The service's routes. Addresses are relative, so that a proxy may put them under a prefix.

import { keyFor, replaceKey } from "./key.js";

const READ_TIMEOUT_MS = 20_000; // a cut network may give no error at all
const NO_KEY = { read: "reading needs a key", admin: "this change needs the admin key" };

export class ApiError extends Error {
  constructor(message, code, status) {
    super(message);
    this.code = code;
    this.status = status;
  }

  /** The same request may well succeed in a moment. */
  get temporary() {
    return this.code === "unreachable" || [429, 503].includes(this.status);
  }
}

const unreachable = () => new ApiError("the service does not answer", "unreachable");

/** Unlike fetch, XMLHttpRequest tells how much of an upload has been sent. */
function exchange(method, path, key, { body, signal, onProgress, timeout = 0 }) {
  signal?.throwIfAborted();
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    const abort = () => request.abort();
    request.open(method, path);
    request.responseType = "json";
    request.timeout = timeout;
    if (key) request.setRequestHeader("Authorization", `Bearer ${key}`);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => resolve(request);
    request.onabort = () => reject(signal?.reason);
    request.onerror = request.ontimeout = () => reject(unreachable());
    request.onloadend = () => signal?.removeEventListener("abort", abort);
    signal?.addEventListener("abort", abort);
    request.send(body);
  });
}

/** Unlike `exchange`, it answers before the body has ended. Errors under /v1 have OpenAI's form. */
async function openStream(method, path, key, { body, signal }) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const answer = await fetch(path, { method, headers, body, signal }).catch(() => {
    throw signal.aborted ? signal.reason : unreachable();
  });
  if (answer.ok) return { status: answer.status, response: answer.body };
  const { error } = await answer.json().catch(() => ({}));
  return { status: answer.status, response: { error: error?.message, code: error?.code } };
}

/** A request in the `background` never opens the key dialog, which would take the user's typing. */
async function call(method, path, how = {}) {
  const role = how.role ?? (method === "GET" ? "read" : "admin");
  for (;;) {
    const key = keyFor(role);
    const { status, response } = await (how.send ?? exchange)(method, path, key, how);
    if (status < 300) return response;
    if (status === 401) {
      if (!how.background && (await replaceKey(role, key))) continue;
      throw new ApiError(NO_KEY[role], "unauthorized", status);
    }
    if (status >= 502 && !response?.code) throw unreachable(); // a proxy answered in its place
    throw new ApiError(response?.error ?? `the service answered ${status}`, response?.code, status);
  }
}

const read = (path, how) => call("GET", path, { ...how, timeout: READ_TIMEOUT_MS });
const at = (name, version, tail = "") =>
  `models/${encodeURIComponent(name)}${tail}${version ? `?${new URLSearchParams({ version })}` : ""}`;

export const listModels = async (how) => (await read("models", how)).models;
export const getModel = (name, version, how) => read(at(name, version), how);
/** It has no timeout, because the service may have to build the version first. */
export const getPlan = (name, version, how) => call("GET", at(name, version, "/plan"), how);
export const uploadModel = (body, how) => call("POST", "models?wait=false", { ...how, body });
export const deleteModel = (name, version) => call("DELETE", at(name, version));
export const setDefaultVersion = (name, version) =>
  call("PATCH", at(name), { body: JSON.stringify({ default_version: version }) });
export const runTexts = (route, body) =>
  call("POST", route, { role: "read", body: JSON.stringify(body) });

/** Yields the chunks of a completion as they come. */
export async function* generate(route, fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true });
  const stream = await call("POST", route, { role: "read", send: openStream, body, signal });
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw unreachable();
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}

/** Asks for the admin key if changes need it. No model can have this name, so nothing changes. */
export const requireAdminKey = (how) => call("POST", "v2/repository/models/-/unload", how);

/** Waits between two polls. */
export function pause(ms, signal) {
  signal.throwIfAborted();
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason);
    signal.addEventListener("abort", abort);
    setTimeout(() => {
      signal.removeEventListener("abort", abort);
      resolve();
    }, ms);
  });
}
