// One stage's details, and the form that answers its question.

const SETTLE_MILLISECONDS = 700;

function drawDiff(text) {
  let inHunk = false;
  return text.split("\n").map((line) => {
    if (line.startsWith("diff --git ")) inHunk = false;
    if (line.startsWith("@@")) inHunk = true;
    if (!inHunk && /^(index |--- |\+\+\+ )/.test(line)) return null;
    const kind = inHunk ? { "+": "added", "-": "removed", "@": "hunk" }[line[0]] : line.startsWith("diff ") ? "file" : "hunk";
    return el(`span.${kind ?? ""}`, {}, `${kind === "file" ? line.replace(/^diff --git a\/(.*) b\/\1$/, "$1") : line}\n`);
  });
}

function drawPart({ title, text, form, status, rows }) {
  const line = (cells, at) => el("tr", {}, cells.map((cell, column) => el(at && column ? "td" : "th", {}, cell)));
  return [
    title && el("h3", {}, status && sign(status), title),
    rows && el("table", {}, rows.map(line)),
    text && el(`pre.${form}`, {}, form === "diff" ? drawDiff(text) : text),
  ];
}

function drawAbout(stage, details) {
  return [
    el("h2", {}, el("span", {}, stage.name), pill(stage.status)),
    facts(details.facts),
    details.problem && el(`pre.banner.${stage.status}`, {}, details.problem),
  ];
}

// `send` gets the very ask that this form was drawn for, whatever the stage asks by then.
function drawAnswer({ ask, choices, revise }, send) {
  const hint = revise ? `With a message, a rejection sends the work back to ${revise}` : "A message, if you have one";
  const message = el("textarea", { rows: 2, placeholder: hint, "aria-label": "Message" });
  const button = (kind, label, approved, choice = null) =>
    el(`button.action.${kind}`, {
      onclick: async () => {
        form.disabled = true;
        form.disabled = await send({ ask, approved, choice, message: message.value });
      },
    }, label);
  const yes = choices.length ? choices.map((choice, at) => button("yes", choice, true, at)) : button("yes", "Approve", true);
  const form = el("fieldset", { disabled: true, "aria-label": "Your answer" }, message, el("div", {}, yes, button("no", "Reject", false)));
  // A click that was aimed at the question before must not land on this one.
  setTimeout(() => (form.disabled = false), SETTLE_MILLISECONDS);
  return form;
}
