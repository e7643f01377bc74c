// A shell command that sends a model its smallest known request.

import { elements } from "../format.js";

const MOST_SPELLED_OUT = 32; // values of one input

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** In ASCII, so that no name can hide a part of the command or control the terminal. */
const json = (value) =>
  JSON.stringify(value).replace(
    /[^ -~]/g,
    (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

function smallestShapes(plan) {
  const size = (shapes) =>
    Object.values(shapes).reduce((sum, shape) => sum + elements(shape), 0) || Infinity;
  return new Map(
    Object.entries(plan.verification.shapes.toSorted((a, b) => size(a) - size(b))[0] ?? {}),
  );
}

/** 1 is safe as a mask and as a divisor. Indices get 0, the only one that every table has. */
function placeholder({ name, datatype }, padding) {
  if (datatype === "BOOL") return "true";
  if (datatype === "BYTES") return '"1"';
  return padding?.inputs.includes(name) && name !== padding.mask && datatype.includes("INT")
    ? "0"
    : "1";
}

/** Pieces of JSON, among which `{value, times}` is a list too long to spell out. */
function tensor(shape, value) {
  const times = elements(shape);
  if (times > MOST_SPELLED_OUT)
    return [`{"shape": ${json(shape)}, "data": [`, { value, times }, "]}"];
  if (!times) return [`{"shape": ${json(shape)}, "data": []}`];
  return [shape.reduceRight((inner, size) => `[${Array(size).fill(inner).join(", ")}]`, value)];
}

/** The command holds no key, only the name of the shell's variable for one. */
export function curl(model, plan, url, keyVariable) {
  const shapes = smallestShapes(plan);
  const inputs = model.inputs
    .filter((port) => !port.optional)
    .flatMap((port, index) => {
      const shape =
        shapes.get(port.name) ??
        (port.shape ?? []).map((size) => (size >= 0 && size === +size ? size : 1));
      return [
        `${index ? "," : ""}\n  ${json(port.name)}: `,
        ...tensor(shape, placeholder(port, plan.padding)),
      ];
    });
  const version = model.version === model.default_version ? "" : ` "version": ${model.version},`;
  const pieces = [`{"model": ${json(model.name)},${version} "inputs": {`, ...inputs, "}}"];
  const body = pieces
    .map((piece) =>
      piece.times
        ? `'"$(yes ${quoted(piece.value)} | head -n ${piece.times} | paste -sd, -)"'`
        : quoted(piece).slice(1, -1),
    )
    .join("");
  const bearer = keyVariable ? ` -H "Authorization: Bearer $${keyVariable}"` : "";
  const command = `curl ${url.includes("[") ? "-g " : ""}${quoted(url)}${bearer}`;
  // An image is longer than a program's argument may be; printf is part of the shell.
  return pieces.some((piece) => piece.times)
    ? `printf %s '${body}' |\n${command} -d @-`
    : `${command} -d '${body}'`;
}
