// Finds repeated layers, by what their partitions are and how they are joined. Names play no part.

const LONGEST_LAYER = 64; // in partitions
const LEAST_SAVING = 3; // in rows; two products in a row are not yet a stack of layers

/**
 * The partitions as blocks, in an order that data flows in. A block is a list of layers, and a
 * layer a list of partitions; a block that does not repeat has one layer.
 */
export function fold(partitions) {
  const rows = (blocks) => blocks.reduce((sum, [layer]) => sum + layer.length, 0);
  const [plain, tidied] = [partitions, sharedFirst(partitions)].map(blocksOf);
  return rows(tidied) <= rows(plain) && rows(tidied) < partitions.length ? tidied : plain;
}

/** A mask or a table of positions is planned where it is first read, inside the first layer. */
function sharedFirst(partitions) {
  const readers = Map.groupBy(
    partitions.flatMap((part) => part.reads),
    (id) => id,
  );
  const isShared = (part) => !part.reads.length && readers.get(part.id)?.length > 1;
  // Reversed, so that what is read soonest stays next to its reader.
  return [
    ...partitions.filter(isShared).reverse(),
    ...partitions.filter((part) => !isShared(part)),
  ];
}

function blocksOf(parts) {
  const places = new Map(parts.map((part, place) => [part.id, place]));
  const steps = parts.map((part) => ({
    kind: [
      part.engine,
      part.state,
      part.kernel,
      part.precision,
      part.fallback?.code,
      part.engine === "portable" && part.operators,
    ].join(),
    reads: part.reads.map((id) => places.get(id)).sort((a, b) => a - b),
  }));

  function between(from, to) {
    const best = bestRun(steps, from, to);
    if (!best) return from < to ? [[parts.slice(from, to)]] : [];
    const { start, length, copies } = best;
    const layers = Array.from({ length: copies }, (_, n) =>
      parts.slice(start + n * length, start + (n + 1) * length),
    );
    return [...between(from, start), layers, ...between(start + copies * length, to)];
  }
  return between(0, parts.length);
}

/** The run that saves the most rows. Of equals, that whose layers hand the fewest results on. */
function bestRun(steps, from, to) {
  let best = null;
  for (let length = 1; length <= LONGEST_LAYER; length++) {
    const tails = new Set(); // of longer runs, so not worth counting
    for (let start = from; start + 2 * length <= to; start++) {
      if (tails.has(start)) continue;
      const copies = countCopies(steps, start, length, to);
      for (let n = 1; n < copies - 1; n++) tails.add(start + n * length);
      const saving = (copies - 1) * length;
      if (saving < (best?.saving ?? LEAST_SAVING)) continue;
      const second = steps.slice(start + length, start + 2 * length);
      const handed = new Set(
        second.flatMap((step) => step.reads).filter((place) => place < start + length),
      ).size;
      if (!best || saving > best.saving || handed < best.handed)
        best = { start, length, copies, saving, handed };
    }
  }
  return best;
}

function countCopies(steps, start, length, end) {
  const same = (a, b) => a.length === b.length && a.every((value, index) => value === b[index]);

  function repeats(place) {
    const [step, earlier] = [steps[place], steps[place - length]];
    if (step.kind !== earlier.kind) return false;
    const moved = earlier.reads.map((source) => (source < start ? source : source + length));
    if (place >= start + 2 * length) return same(step.reads, moved);
    // Where the second layer reads the first, the first may read anything that came before it.
    const inside = (reads) => reads.filter((source) => source >= start + length);
    const shared = step.reads.filter((source) => source < start);
    return (
      same(inside(step.reads), inside(moved)) && shared.every((source) => moved.includes(source))
    );
  }

  let place = start + length;
  while (place < end && repeats(place)) place++;
  return Math.floor((place - start) / length);
}
