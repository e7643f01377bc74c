// The arrows of the drawing. One to the next box is straight; others pass down a lane on the left.

import { replace, svg } from "../dom.js";

const [LANE, RADIUS, HEAD] = [14, 8, 4]; // in pixels

/** Each pair of rows once. What a layer hands to the next is left to the frame around them. */
export function edgesOf(places) {
  const edges = new Map();
  for (const { part, row, layer } of places.values()) {
    for (const source of part.reads.map((id) => places.get(id))) {
      if (source.row.layers === row.layers && source.layer !== layer) continue;
      edges.set(`${source.row.index} ${row.index}`, { from: source.row.index, to: row.index });
    }
  }
  assignLanes([...edges.values()].filter(({ from, to }) => to > from + 1));
  return [...edges.values()];
}

/** The edges from one row share a lane. Shorter ones take the inner lanes, and so cross less. */
function assignLanes(edges) {
  const bundles = [...Map.groupBy(edges, (edge) => edge.from)].map(([from, members]) => ({
    from,
    to: Math.max(...members.map((edge) => edge.to)),
    members,
  }));
  const lanes = [];
  for (const bundle of bundles.sort((a, b) => a.to - a.from - (b.to - b.from))) {
    const isFree = (lane) =>
      lane.every((other) => other.to <= bundle.from || bundle.to <= other.from);
    const lane = lanes.some(isFree) ? lanes.findIndex(isFree) : lanes.push([]) - 1;
    lanes[lane].push(bundle);
    for (const edge of bundle.members) edge.lane = lane + 1;
  }
}

export function drawEdges(canvas, flow, rows, edges, selected) {
  const origin = flow.getBoundingClientRect();
  const boxes = rows.map(({ box }) => {
    const { x, y, width, height } = box.getBoundingClientRect();
    return new DOMRect(x - origin.x, y - origin.y, width, height);
  });
  const lanes = Math.max(1, ...edges.map((edge) => edge.lane ?? 0));
  const spacing = Math.min(LANE, (boxes[0].left - RADIUS - 10) / lanes);
  const isNear = ({ from, to }) => from === selected || to === selected;
  const line = (edge) => {
    const [from, to] = [boxes[edge.from], boxes[edge.to]];
    const d = edge.lane
      ? detour(from, to, from.left - RADIUS - edge.lane * spacing)
      : straight(from, to);
    return svg("path", { d, class: isNear(edge) && "near" });
  };
  replace(canvas, edges.toSorted((a, b) => isNear(a) - isNear(b)).map(line));
}

function straight(from, to) {
  return `M${from.left + from.width / 2} ${from.bottom} V${to.top - 2} m${-HEAD} ${-HEAD} l${HEAD} ${HEAD} l${HEAD} ${-HEAD}`;
}

/** It leaves low and arrives high, so that what enters a box is told from what leaves it. */
function detour(from, to, x) {
  const [start, end] = [from.top + from.height * 0.7, to.top + to.height * 0.3];
  return `M${from.left} ${start} H${x + RADIUS} q${-RADIUS} 0 ${-RADIUS} ${RADIUS}
    V${end - RADIUS} q0 ${RADIUS} ${RADIUS} ${RADIUS}
    H${to.left - 2} m${-HEAD} ${-HEAD} l${HEAD} ${HEAD} l${-HEAD} ${HEAD}`;
}
