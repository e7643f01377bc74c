// How to call a model: its inputs and outputs, and a command to paste.

import { h } from "../dom.js";
import { key } from "../key.js";
import { curl } from "./curl.js";

export function calling(model, plan) {
  const signature = h(
    "table.ports",
    ports("Inputs", model.inputs),
    ports("Outputs", model.outputs),
  );
  return h(
    "section",
    h("div.heading", h("h2", "Call it")),
    h(
      "div.calling",
      h("div.card.padded.stack", command(model, plan)),
      h("div.card.padded", { tabindex: 0 }, signature),
    ),
  );
}

function ports(title, list) {
  const row = ({ name, datatype, shape, optional }) =>
    h(
      "tr",
      h("td", h("code", name), optional && h("span.muted", " optional")),
      h("td.muted", datatype),
      h("td.muted", shape ? `[${shape.join(", ")}]` : ""),
    );
  return h(
    "tbody",
    h("tr", h("th", { colspan: 3, scope: "rowgroup" }, h("h4", title))),
    list.map(row),
  );
}

function command(model, plan) {
  if (model.inputs.some((port) => !port.optional && ["SEQUENCE", "MAP"].includes(port.datatype))) {
    return h("p", "This model takes a sequence or a map, and only tensors can be sent.");
  }
  const url = new URL("infer", location.origin + location.pathname).href;
  // The key itself stays off the screen, which others may see.
  const [shown, copied] = [{ variable: "FUSELINE_INFER_KEY" }, { value: key.value }].map((form) =>
    curl(model, plan, url, key.guardsReads ? form : null),
  );
  const button = h("button", { "aria-live": "polite" }, "Copy");
  button.addEventListener("click", () => {
    button.textContent = copy(copied) ? "Copied" : "Select it to copy";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  const note = `The values are placeholders.${key.guardsReads ? " Copy fills in your key." : ""}`;
  return [h("pre.command", { tabindex: 0 }, shown), h("div.actions", h("small", note), button)];
}

/** navigator.clipboard exists only under HTTPS and on localhost. */
function copy(text) {
  const write = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", write);
  const done = document.execCommand("copy");
  document.removeEventListener("copy", write);
  return done;
}
