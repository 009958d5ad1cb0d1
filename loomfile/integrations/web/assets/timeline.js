// The timeline: a row for each stage, and a bar for each process and each wait for a person.

const SPAN_NAMES = { agent: "agent", shell: "shell", verify: "check", approval: "a person" };
const IDLE_SHARE = 0.12;
const IDLE_SECONDS = 5;

// A night's wait for an approval would flatten all the work, so long stretches with no process are drawn short.
function timeScale(spans, start, end) {
  const work = spans.filter((span) => span.kind !== "approval").sort((one, other) => one.start - other.start);
  const gaps = [];
  let reached = start;
  for (const span of [...work, { start: end }]) {
    if (span.start > reached) gaps.push({ start: reached, length: span.start - reached });
    reached = Math.max(reached, span.end ?? end);
  }
  const busy = end - start - gaps.reduce((sum, gap) => sum + gap.length, 0);
  const kept = Math.max(busy * IDLE_SHARE, 0.1);
  const idle = gaps.filter((gap) => gap.length > Math.max(2 * kept, IDLE_SECONDS));
  const passed = (gap, time) => Math.min(Math.max(time - gap.start, 0), gap.length);
  const drawn = (time) => idle.reduce((left, gap) => left - passed(gap, time) * (1 - kept / gap.length), time - start);
  const percent = (time) => (100 * drawn(time)) / (drawn(end) || 1);
  return { idle, stretch: (from, to) => ({ left: `${percent(from)}%`, width: `${percent(to) - percent(from)}%` }) };
}

function drawTimeline(run, now, filter, select) {
  const spansIn = (stages) => walk(stages).flatMap((stage) => stage.spans);
  const { idle, stretch } = timeScale(spansIn(run.stages), run.started, now);
  const bar = (kind, start, end, title) => el(`i.bar.${kind}`, { style: stretch(start, end), title: `${title}: ${duration(end - start)}` });

  function row(stage, depth, bars, time) {
    return el("button.row", { "data-key": stage.id, onclick: () => select(stage.id) },
      el("span.name", { style: { paddingLeft: `${depth * 14}px` }, title: stage.name }, sign(stage.status), el("span", {}, stage.label)),
      el("span.track", {}, bars, idle.map((gap) => bar("idle", gap.start, gap.start + gap.length, "no process ran"))),
      el("span.time", {}, time));
  }

  function rows(stage, depth) {
    const inner = stage.inner.flatMap((each) => rows(each, depth + 1));
    if (!inner.length && !`${stage.name} ${stage.status}`.toLowerCase().includes(filter)) return [];
    let spans = spansIn([stage]).map((span) => ({ end: now, ...span }));
    if (stage.inner.length && spans.length) {
      const cover = (one, other) => ({ kind: "group", start: Math.min(one.start, other.start), end: Math.max(one.end, other.end) });
      spans = [spans.reduce(cover, spans[0])];
    }
    const bars = spans.map((span) => bar(span.kind, span.start, span.end, SPAN_NAMES[span.kind] ?? span.kind));
    const seconds = spans.reduce((sum, span) => sum + span.end - span.start, 0);
    const time = spans.length ? duration(seconds) : stage.reused ? "reused" : stage.status;
    return [row(stage, depth, bars, time), ...inner];
  }

  const whole = { id: WHOLE_RUN, label: "Whole run", status: run.status };
  const found = run.stages.flatMap((stage) => rows(stage, 0));
  return [
    row(whole, 0, bar("group", run.started, now, "from start to end"), duration(now - run.started)),
    found.length ? found : el("p.empty", {}, "No stage matches."),
  ];
}

const drawLegend = () =>
  Object.entries({ ...SPAN_NAMES, idle: "idle, drawn short" }).map(([kind, name]) => el("span", {}, el(`i.bar.${kind}`, {}), name));
