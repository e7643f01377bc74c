// Fallbacks and near misses: each distinct reason once, the gravest first, with what to do.

import { h, prose } from "../dom.js";
import { count, engineTitle, sentence } from "../format.js";
import { stateLabel, toneOf } from "./partition.js";

const SHOWN_AT_FIRST = 4;

function grouped(items, keyOf) {
  return [...Map.groupBy(items, (item) => JSON.stringify(keyOf(item))).values()];
}

export function findings(plan, reveal) {
  const declined = plan.partitions.filter((part) => part.fallback);
  const fallbacks = grouped(declined, (part) => [part.engine, part.fallback]);
  fallbacks.sort(
    (a, b) => b[0].fallback.unexpected - a[0].fallback.unexpected || b.length - a.length,
  );
  const misses = grouped(plan.near_misses, (miss) => [miss.engine, miss.message]);
  const all = [
    ...fallbacks.map((parts) => fallback(parts, reveal)),
    ...misses.map((group) => nearMiss(group, plan, reveal)),
  ];
  if (!all.length) return h("p.all-clear", "No fallbacks and no near misses.");
  const rest = all.splice(SHOWN_AT_FIRST);
  const totals = `${count(declined.length, "fallback")}, ${count(plan.near_misses.length, "near miss", "near misses")}`;
  return h(
    "section.findings",
    h("div.heading", h("h2", "Not fused"), h("span.muted", totals)),
    h(
      "div.card",
      all,
      rest.length > 0 && h("details", h("summary", count(rest.length, "more reason")), rest),
    ),
  );
}

function fallback(parts, reveal) {
  const [{ id, engine, fallback: why }] = parts;
  return finding({
    tone: toneOf(parts[0]),
    label: stateLabel(parts[0]),
    engine,
    reason: why.message,
    advice: why.advice,
    where: h("button.link", { onclick: () => reveal(id) }, count(parts.length, "partition")),
  });
}

/** A node's name, which leads to its partition if it has one. */
export function nodeLink(name, plan, reveal) {
  const part = plan.partitions.find(({ nodes }) => nodes.includes(name));
  const node = h("code", name);
  return part ? h("button.link", { onclick: () => reveal(part.id) }, node) : node;
}

function nearMiss([miss, ...others], plan, reveal) {
  return finding({
    tone: "portable",
    label: "near miss",
    engine: miss.engine,
    reason: miss.message,
    advice: miss.advice,
    where: [
      "at ",
      nodeLink(miss.node, plan, reveal),
      others.length > 0 && ` and ${count(others.length, "other")}`,
    ],
  });
}

function finding({ tone, label, engine, reason, advice, where }) {
  return h(
    "article.finding",
    { "data-tone": tone },
    h(
      "div",
      h("header", h("h3", engineTitle(engine)), h("span.pill", label), h("span.muted", where)),
      h("p", sentence(reason)),
    ),
    h("div.advice", h("h4", "What to do"), h("p", prose(advice))),
  );
}
