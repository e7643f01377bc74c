// A box that streams a decoder's answer to a message, or its continuation of a text.

import { generate } from "../api.js";
import { h, replace } from "../dom.js";
import { count, sentence } from "../format.js";

const MOST_TOKENS = 256;

export function generationForm({ name, version }, { chat }) {
  const prompt = h("textarea", { required: true, rows: 3 });
  const [answer, summary] = [h("p.generated"), h("p", { role: "status" })];
  const problem = h("p.problem", { role: "alert" });
  const submit = h("button.primary", "Run");
  let running = null;
  const stop = h("button", { type: "button", hidden: true, onclick: () => running.abort() }, "Stop");

  async function stream(signal) {
    const [route, input] = chat
      ? ["v1/chat/completions", { messages: [{ role: "user", content: prompt.value }] }]
      : ["v1/completions", { prompt: prompt.value }];
    const settings = { temperature: 0, max_tokens: MOST_TOKENS };
    const fields = { model: name, version, stream_options: { include_usage: true } };
    const start = performance.now();
    for await (const chunk of generate(route, { ...fields, ...settings, ...input }, signal)) {
      if (!answer.isConnected) running.abort(); // the user has left this page
      for (const { delta, text } of chunk.choices) answer.append(delta?.content ?? text);
      if (chunk.usage) {
        const seconds = ((performance.now() - start) / 1000).toFixed(2);
        replace(summary, `${count(chunk.usage.completion_tokens, "token")} in ${seconds} s`);
      }
    }
  }

  async function onsubmit(event) {
    event.preventDefault();
    running = new AbortController();
    for (const part of [answer, summary, problem]) replace(part);
    [submit.disabled, stop.hidden] = [true, false];
    try {
      await stream(running.signal);
    } catch (error) {
      if (running.signal.aborted) replace(summary, "Stopped");
      else replace(problem, sentence(error.message));
    } finally {
      [submit.disabled, stop.hidden] = [false, true];
    }
  }

  const label = h("label.field", chat ? "Message" : "Text to continue", prompt);
  return h("form", { onsubmit }, label, h("div.actions", submit, stop), problem, answer, summary);
}
