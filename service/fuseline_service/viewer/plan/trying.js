// A box in which to try a text on a model that has a text task.

import { runTexts } from "../api.js";
import { h, prose, replace } from "../dom.js";
import { count, sentence } from "../format.js";
import { generationForm } from "./generating.js";

const NUMBERS_SHOWN = 6;
const ONE_A_LINE = "one on each line";

/** For each task: the second field's label, and what makes the rows of the answer. */
const TASKS = {
  embed: {
    second: `Texts to compare it with, ${ONE_A_LINE} (optional)`,
    async run(send, text, others) {
      const [own, ...rest] = await send("embed", { inputs: [text, ...others] });
      const cosine = (vector) => vector.reduce((sum, x, n) => sum + x * own[n], 0);
      const start = own.slice(0, NUMBERS_SHOWN).map((x) => x.toFixed(4));
      return {
        note: `${count(own.length, "number")}: ${start.join(", ")}, …`,
        heads: ["Text", "Cosine similarity"],
        rows: rest.map((vector, n) => [others[n], cosine(vector)]).sort((a, b) => b[1] - a[1]),
      };
    },
  },
  rerank: {
    first: "Query",
    second: `Documents, ${ONE_A_LINE}`,
    needsSecond: true,
    async run(send, query, texts) {
      const ranks = await send("rerank", { query, texts });
      return { heads: ["Document", "Score"], rows: ranks.map((r) => [texts[r.index], r.score]) };
    },
  },
  classify: {
    async run(send, inputs) {
      const labels = await send("predict", { inputs });
      return { heads: ["Label", "Score"], rows: labels.map((each) => [each.label, each.score]) };
    },
  },
};

export function trying(model, { text }) {
  if (!text) return null;
  const card = h("div.card.padded", content(model, text));
  return h("section.trying", h("div.heading", h("h2", "Try a text")), card);
}

function content(model, { tasks, generation, reason }) {
  if (generation) return generationForm(model, generation);
  if (tasks.length) return form(model, TASKS[tasks[0]]);
  return h("p", prose(sentence(`this model does not accept text: ${reason}`)));
}

function form({ name, version }, task) {
  const first = h("textarea", { required: true, rows: 2 });
  const second = h("textarea", { required: task.needsSecond, rows: 3 });
  const [result, problem] = [h("div.stack", { role: "status" }), h("p.problem", { role: "alert" })];
  const submit = h("button.primary", "Run");
  const send = (route, body) => runTexts(route, { model: name, version, ...body });

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      const lines = second.value.split("\n").filter((line) => line.trim());
      replace(result, answer(await task.run(send, first.value, lines)));
      replace(problem);
    } catch (error) {
      replace(result);
      replace(problem, sentence(error.message));
    } finally {
      submit.disabled = false;
    }
  }

  return h(
    "form",
    { onsubmit },
    h("label.field", task.first ?? "Text", first),
    task.second && h("label.field", task.second, second),
    h("div.actions", submit),
    problem,
    result,
  );
}

function answer({ note, heads, rows }) {
  const row = ([text, score]) => h("tr", h("td", text), h("td.mono", score.toFixed(4)));
  const head = h(
    "tr",
    heads.map((text) => h("th", { scope: "col" }, text)),
  );
  return [note && h("p.mono", note), rows.length > 0 && h("table", head, rows.map(row))];
}
