// On a card: which nodes run on the host, what that costs, and whether requests replay from graphs.

import { facts, h } from "../dom.js";
import { count, sentence } from "../format.js";
import { nodeLink } from "./findings.js";

const NODES_SHOWN = 12;

export function placement(plan, reveal) {
  if (!plan.placement) return null;
  const { host_nodes: nodes, copies, cuda_graphs: replays, reason } = plan.placement;
  const more = nodes.length - NODES_SHOWN;
  const listed = [
    nodes.slice(0, NODES_SHOWN).map((name) => h("div", nodeLink(name, plan, reveal))),
    more > 0 && h("div.muted", `and ${count(more, "other")}`),
  ];
  return h(
    "section.placement",
    h("div.heading", h("h2", "Placement")),
    h(
      "div.card.padded",
      facts({
        "On the host": nodes.length ? listed : "Nothing: every node runs on the card",
        Copies: `${count(copies, "copy", "copies")} between host and card within a run`,
        "CUDA graphs": replays ? "On" : `Off. ${sentence(reason)}`,
        "Source model": plan.runtime.source_on_cpu && "Runs on the CPU, if a request needs it",
      }),
    ),
  );
}
