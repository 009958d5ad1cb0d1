// What is shown, and where it comes from: the report inside the page, or else the server, once a second.

const report = JSON.parse(byId("report").textContent);
const POLL_MILLISECONDS = 1000;
const view = { runId: "", run: report?.run, stageId: "", details: null, tab: "", refusal: "" };

async function request(path, query, body) {
  const options = body && { method: "POST", body: JSON.stringify(body) };
  const base = location.pathname.replace(/\/?$/, "/");
  const response = await fetch(`${base}${path}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new Error("`loom ui` does not answer, so this page is no longer live.");
  });
  const reply = await response.json().catch(() => ({ error: `\`loom ui\` answered: ${response.statusText}` }));
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

async function act(path, run, body) {
  view.refusal = await request(path, { run }, body).then(() => "", (error) => `Not done: ${error.message}`);
  refresh();
  return !view.refusal;
}

function choose(runId, stageId) {
  if (runId !== view.runId) view.run = report?.run;
  if (runId !== view.runId || stageId !== view.stageId) Object.assign(view, { runId, stageId, details: null, refusal: "" });
  history.replaceState(null, "", `#${new URLSearchParams({ ...(runId && { run: runId }), stage: stageId })}`);
}

function select(stageId, runId = view.runId) {
  choose(runId, stageId);
  return refresh();
}

function mostPressing(run) {
  const leaves = walk(run.stages).filter((stage) => !stage.inner.length);
  const first = (status) => leaves.find((stage) => stage.status === status);
  const failure = run.status !== "succeeded" && (first("failed") ?? first("rejected"));
  return (run.asks[0] || failure || first("running"))?.id ?? WHOLE_RUN;
}

let latest = 0;

// Only the newest call may draw, so that a slow reply never stands under another stage's name.
async function refresh(listToo = false) {
  const mine = ++latest;
  const get = async (path, query) => {
    const reply = await request(path, query);
    if (mine !== latest) throw new Error("overtaken");
    return reply;
  };
  let trouble = "";
  try {
    if (listToo) showRuns(await get("runs"));
    if (view.runId && !report) view.run = (await get("run", { run: view.runId, seen: view.run?.version ?? "" })) ?? view.run;
    if (view.run) {
      if (view.stageId !== WHOLE_RUN && !selected()) choose(view.runId, mostPressing(view.run));
      const stale = !view.details || view.details.version !== view.run.version || selected()?.status === "running";
      if (report) view.details = report.details[view.stageId];
      else if (stale) view.details = { version: view.run.version, ...(await get("stage", { run: view.runId, stage: view.stageId })) };
    }
  } catch (error) {
    trouble = error.message;
  }
  if (mine === latest) show(trouble);
}

const selected = () => walk(view.run.stages).find((stage) => stage.id === view.stageId);

function showRuns({ runs, older, here }) {
  if (!view.runId && runs.length) choose(here ?? runs[0].id, "");
  const item = (run) =>
    el("button.entry", { "data-key": run.id, title: run.folder, onclick: () => select("", run.id) },
      sign(run.status),
      el("span", {}, el("b", {}, run.title), el("small", {}, present([run.rehearsal && "rehearsal", run.started && when(run.started)]).join(" · "))));
  const section = (title, members) => members.length > 0 && [el("h2", {}, title), members.map(item)];
  redraw(byId("runs"), [runs, older], () => [
    el("p.brand", {}, "loom"),
    section("Active", runs.filter((run) => run.open)),
    section("Ended", runs.filter((run) => !run.open)),
    older && el("p.empty", {}, "Older runs: see `loom ps --all`"),
  ]);
  byId("runs").hidden = false;
}

function showHeading({ run, runId }) {
  const cancel = () => confirm(`Stop run ${run.run} and all its processes? Finished work is kept.`) && act("cancel", runId, {});
  redraw(byId("heading"), [runId, run?.status, run?.facts, run?.open], () => run ? [
    el("h1", {}, el("span", {}, run.title), pill(run.status), run.rehearsal && pill("rehearsal")),
    !report && run.open && el("button.action.no", { "data-key": "cancel", onclick: cancel }, "Cancel run"),
    facts([`Run ${run.run}`, when(run.started), ...run.facts]),
  ] : !runId && el("p.empty", {}, "No runs yet. Start one with `loom up`, and it will appear here."));

  const [ask, ...more] = run?.asks ?? [];
  const review = async () => {
    view.tab = "Question";
    await select(ask.id);
    byId("panel").focus();
  };
  redraw(byId("banners"), [run?.warnings, run?.asks], () => [
    run?.warnings.map((warning) => el("p.banner", {}, warning)),
    ask && el("button.banner.waiting", { "data-key": "review", onclick: review },
      sign("waiting"), el("b", {}, ask.name), el("span", {}, ask.question), more.length > 0 && el("small", {}, `and ${more.length} more`)),
  ]);
  document.title = run ? `${run.title}: ${run.status} · loom` : "loom";
}

function showPanel({ run, runId, stageId, details, refusal }) {
  const stage = selected() ?? { name: "Whole run", status: run.status };
  const tabs = details?.tabs ?? [];
  const titles = tabs.map((tab) => tab.title);
  // A new question gets a new form, and comes into sight with it.
  const ask = !report && run.open && details?.ask;
  const send = (answer) => act("answer", runId, answer).finally(() => byId("panel").focus());
  if (redraw(byId("answer"), [runId, ask], () => ask && drawAnswer(ask, send)) && ask) {
    view.tab = "Question";
    byId("parts").scrollTop = 0;
  }
  const tab = tabs.find((each) => each.title === view.tab) ?? tabs[0];
  const open = (title) => () => showPanel(Object.assign(view, { tab: title }));
  redraw(byId("about"), [stage.name, stage.status, details?.facts, details?.problem, refusal], () => details && [
    drawAbout(stage, details),
    refusal && el("p.banner.failed", { role: "alert" }, refusal),
  ]);
  redraw(byId("tabs"), titles, () => titles.map((title) => el("button", { role: "tab", "data-key": title, onclick: open(title) }, title)));
  markCurrent(byId("tabs"), tab?.title, "aria-selected");

  const parts = byId("parts");
  const place = `${runId} ${stageId} ${tab?.title}`;
  const following = tab?.title === "Transcript" && parts.scrollTop + parts.clientHeight >= parts.scrollHeight - 4;
  const drawn = redraw(parts, [place, tab], () => tab?.parts.map(drawPart) ?? el("p.empty", {}, "Nothing to show yet."));
  if (parts.place !== place) parts.scrollTop = 0;
  else if (drawn && following) parts.scrollTop = parts.scrollHeight;
  parts.place = place;
}

function show(trouble) {
  const { run, stageId } = view;
  byId("trouble").hidden = !trouble;
  redraw(byId("trouble"), trouble, () => trouble);
  byId("run").hidden = !run;
  markCurrent(byId("runs"), view.runId);
  showHeading(view);
  if (!run) return;
  const ticking = !report && !trouble && run.open && run.status !== "interrupted";
  const now = Math.max(run.updated, ticking ? Math.floor(Date.now() / 1000) : 0);
  const filter = byId("filter").value.trim().toLowerCase();
  const shape = JSON.stringify(run.stages, (key, value) => (key === "spans" ? undefined : value));
  redraw(byId("graph"), shape, () => drawGraph(run.stages, select));
  redraw(byId("rows"), [run.run, run.version, now, filter], () => drawTimeline(run, now, filter, select));
  showPanel(view);
  for (const box of [byId("graph"), byId("rows")]) {
    const current = markCurrent(box, stageId);
    if (box.revealed !== stageId) reveal(box, current);
    box.revealed = stageId;
  }
}

async function poll() {
  if (!document.hidden || !view.run) await refresh(true);
  setTimeout(poll, POLL_MILLISECONDS);
}

const wanted = new URLSearchParams(location.hash.slice(1));
Object.assign(view, { runId: wanted.get("run") ?? "", stageId: wanted.get("stage") ?? "" });
for (const id of ["runs", "graph", "rows", "tabs"]) arrowKeys(byId(id));
byId("legend").append(...drawLegend());
byId("filter").oninput = () => show(byId("trouble").textContent);
if (report) refresh();
else poll();
