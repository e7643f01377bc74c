// The service's errors, reworded for someone who uses a browser.

import { sentence } from "./format.js";

export const explain = (message) =>
  sentence(
    message
      .replace(/, which curl drops.*/, "; drop the whole folder")
      .replace(/[,;] (and )?with curl\b.*/, ""),
  );

/** The service knows the model and the samples only by their places in the upload. */
export function nameFiles(message, { model, sample: samples }) {
  const named = message
    .replace(/^the (model )?file\b/, () => `'${model[0].name}'`)
    .replace(/\bsample (\d+)\b/, (words, n) =>
      samples?.[n - 1] ? `the sample '${samples[n - 1].name}'` : words,
    );
  return named === message ? `'${model[0].name}' can't be served: ${message}` : named;
}
