// The graph. The browser lays the boxes out in columns; the edges are then drawn between where they fell.

const MOST_STACKED = 4; // more stages than this, side by side, are drawn as tiles

function drawGraph(stages, select) {
  const edges = [];

  const choice = (what, stage, ...children) =>
    el(`button.${what}.${stage.status}`, {
      "data-key": stage.id,
      title: `${stage.name}: ${stage.status}`,
      "aria-label": `${stage.name}: ${stage.status}`,
      onclick: () => select(stage.id),
    }, children);

  function tiles(members) {
    const columns = Math.min(members.length, Math.ceil(Math.sqrt(members.length * 4)));
    const style = { gridTemplateColumns: `repeat(${columns}, auto)` };
    return el("div.tiles", { style }, members.map((stage) => choice("tile", stage, SIGNS[stage.status])));
  }

  function box(stage) {
    const note = present([stage.fansOut && `× ${stage.inner.length}`, stage.note, stage.reused && "reused"]).join(" · ");
    const words = [el("b", {}, stage.label), el("small", {}, note || (stage.inner.length ? "" : stage.kind ?? stage.status))];
    if (!stage.inner.length) return choice(`node.${stage.kind ?? ""}`, stage, sign(stage.status), el("span", {}, words));
    const many = stage.fansOut && (stage.inner.length > MOST_STACKED || stage.inner.some((item) => item.inner.length));
    return el("div.frame", {}, choice("title", stage, sign(stage.status), words), many ? tiles(stage.inner) : level(stage.inner));
  }

  // Many stages with the same neighbours share one box, and so one edge.
  function bundled(members) {
    const readers = new Map(members.map((stage) => [stage.id, []]));
    for (const stage of members) for (const need of stage.waits) readers.get(need).push(stage.id);
    const alike = new Map();
    for (const stage of members) {
      const key = stage.inner.length || stage.revise ? stage.id : `${[...stage.waits].sort()} ${readers.get(stage.id)}`;
      alike.set(key, [...(alike.get(key) ?? []), stage]);
    }
    return [...alike.values()].flatMap((same) => {
      if (same.length <= MOST_STACKED) return same.map((stage) => ({ stages: [stage], node: box(stage) }));
      const title = el("div.title", {}, el("b", {}, `${same[0].label} … ${same.at(-1).label}`), el("small", {}, `× ${same.length}`));
      return [{ stages: same, node: el("div.frame", {}, title, tiles(same)) }];
    });
  }

  function level(members) {
    const columns = [];
    const loops = [];
    const placed = new Map();
    const place = (cell, rank, sources) => {
      (columns[rank] ??= []).push(Object.assign(cell, { rank, sources }));
      for (const source of sources) edges.push({ from: source.node, to: cell.node });
      return cell;
    };
    // An edge that skips a column gets a gap in it, so that it never runs behind a box.
    const carried = (cell, rank) =>
      cell.rank === rank ? cell : carried((cell.onward ??= place({ node: el("div.gap", {}) }, cell.rank + 1, [cell])), rank);

    for (const cell of bundled(members)) {
      const { waits, revise } = cell.stages[0];
      const needs = [...new Set(waits.map((need) => placed.get(need)))];
      const rank = Math.max(-1, ...needs.map((need) => need.rank)) + 1;
      place(cell, rank, needs.map((need) => carried(need, rank - 1)));
      for (const stage of cell.stages) placed.set(stage.id, cell);
      if (placed.has(revise)) loops.push([cell, placed.get(revise)]);
    }
    // A box lies near its sources. Both ends of a `revise` go on top, and its edge passes over all between them.
    const mean = (sources) => sources.reduce((sum, source) => sum + source.row, 0) / (sources.length || 1);
    const height = (cell) => (loops.flat().includes(cell) ? -1 : mean(cell.sources));
    for (const column of columns) {
      column.sort((one, other) => height(one) - height(other)).forEach((cell, row) => (cell.row = row));
    }
    for (const [gate, target] of loops) {
      const over = columns.slice(target.rank, gate.rank + 1).map((column) => column[0].node);
      edges.push({ from: gate.node, to: target.node, over });
    }
    return el(loops.length ? "div.level.loops" : "div.level", {}, columns.map((column) => el("div.column", {}, column.map((cell) => cell.node))));
  }

  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  svg.setAttribute("aria-hidden", true);
  const canvas = el("div.canvas", {}, svg, level(stages));
  const sizes = new ResizeObserver(() => (canvas.isConnected ? drawEdges(svg, edges) : sizes.disconnect()));
  sizes.observe(canvas);
  return canvas;
}

function drawEdges(svg, edges) {
  const origin = svg.getBoundingClientRect();
  const shape = (tag, attributes, text = "") => {
    const node = document.createElementNS(svg.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
    return node;
  };
  const measure = (node) => {
    const { x, y, width, height } = node.getBoundingClientRect();
    const [left, top] = [x - origin.x, y - origin.y];
    return { left, top, right: left + width, centre: left + width / 2, middle: top + height / 2 };
  };
  const shapes = edges.flatMap(({ from, to, over }) => {
    const [a, b] = [measure(from), measure(to)];
    if (over) {
      const high = Math.min(...over.map((node) => measure(node).top)) - 16;
      const path = `M${a.centre},${a.top} V${high + 8} q0,-8 -8,-8 H${b.centre + 8} q-8,0 -8,8 V${b.top - 2}`;
      return [
        shape("path", { d: path, class: "back" }),
        shape("path", { d: `M${b.centre - 4},${b.top - 6} l4,5 l4,-5` }),
        shape("text", { x: (a.centre + b.centre) / 2, y: high + 4 }, "revise"),
      ];
    }
    const half = (a.right + b.left) / 2;
    const end = to.matches(".gap") ? `H${b.right}` : "h4 m-5,-4 l5,4 l-5,4";
    return shape("path", { d: `M${a.right},${a.middle} C${half},${a.middle} ${half - 4},${b.middle} ${b.left - 5},${b.middle} ${end}` });
  });
  svg.replaceChildren(...shapes);
}
