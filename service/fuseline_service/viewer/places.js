// The viewer's addresses: #/ for the list, and #/models/NAME?version=N for a model.

export function addressOf(name, version) {
  return name ? `#/models/${name}${version ? `?version=${version}` : ""}` : "#/";
}

export function currentPlace() {
  const [, name, version] = location.hash.match(/^#\/models\/([^?]+)(?:\?version=(\d+))?/) ?? [];
  return { name, version };
}

/** Shows the page afresh, even if it is the current one. */
export function navigate(name, version) {
  if (location.hash === addressOf(name, version)) refresh();
  else location.hash = addressOf(name, version);
}

export const refresh = () => dispatchEvent(new HashChangeEvent("hashchange"));
