// How to call a model: its inputs and outputs, and a command to paste.

import { h } from "../dom.js";
import { inferenceNeedsKey } from "../key.js";
import { curl } from "./curl.js";

const KEY_VARIABLE = "FUSELINE_INFER_KEY";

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
  const line = curl(model, plan, url, inferenceNeedsKey() && KEY_VARIABLE);
  const button = h("button", { "aria-live": "polite" }, "Copy");
  button.addEventListener("click", () => {
    button.textContent = copy(line) ? "Copied" : "Select it to copy";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  const note = [
    "The values are placeholders.",
    inferenceNeedsKey() && [" Set ", h("code", KEY_VARIABLE), " in your shell first."],
  ];
  return [h("pre.command", { tabindex: 0 }, line), h("div.actions", h("small", note), button)];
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
