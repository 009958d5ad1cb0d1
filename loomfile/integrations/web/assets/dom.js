"use strict";
// Building blocks. Text enters the page only as text nodes and attribute values, never as markup.

const WHOLE_RUN = "run";
const SIGNS = { succeeded: "✓", failed: "✕", rejected: "✕", waiting: "?", cancelled: "–", interrupted: "!" };

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter(Boolean);
const walk = (stages) => stages.flatMap((stage) => [stage, ...walk(stage.inner)]);

// el("button.row.failed", {title: "…", onclick}, child, …)
function el(what, attributes, ...children) {
  const [tag, ...classes] = what.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}

// Rebuilds a part of the page only if what it shows has changed, and keeps the focus and the scroll position.
function redraw(box, shows, build) {
  const digest = JSON.stringify(shows);
  // A button that is replaced between press and release gets no click.
  if (box.shows === digest || box.querySelector("button:active")) return false;
  box.shows = digest;
  const focused = box.contains(document.activeElement) && document.activeElement.dataset.key;
  const { scrollLeft, scrollTop } = box;
  box.replaceChildren(...present([build()]));
  box.scrollTo(scrollLeft, scrollTop);
  if (focused) box.querySelector(`[data-key="${focused}"]`)?.focus({ preventScroll: true });
  return true;
}

// A list is one stop for Tab, at its current item. The arrow keys move within it.
function arrowKeys(box) {
  box.addEventListener("keydown", (event) => {
    const items = [...box.querySelectorAll("[data-key]")];
    const at = items.indexOf(event.target);
    const to = { ArrowDown: at + 1, ArrowRight: at + 1, ArrowUp: at - 1, ArrowLeft: at - 1, Home: 0, End: items.length - 1 };
    if (at < 0 || event.altKey || event.metaKey || !items[to[event.key]]) return;
    event.preventDefault();
    items[to[event.key]].focus();
    items[to[event.key]].click();
  });
}

function markCurrent(box, key, attribute = "aria-current") {
  const items = [...box.querySelectorAll("[data-key]")];
  const current = items.find((item) => item.dataset.key === key);
  for (const item of items) {
    item.setAttribute(attribute, item === current);
    item.tabIndex = item === (current ?? items[0]) ? 0 : -1;
  }
  return current;
}

// Unlike scrollIntoView, this leaves the page itself where it is.
function reveal(box, item) {
  if (!item) return;
  const outer = box.getBoundingClientRect();
  const inner = item.getBoundingClientRect();
  if (inner.top < outer.top + 28 || inner.bottom > outer.bottom) box.scrollTop += inner.top - outer.top - outer.height / 2;
  if (inner.left < outer.left || inner.right > outer.right) box.scrollLeft += inner.left - outer.left - outer.width / 2;
}

const sign = (status) => el(`span.sign.${status}`, { role: "img", "aria-label": status }, SIGNS[status]);
const pill = (status) => el(`span.pill.${status}`, {}, status);
const facts = (words) => el("p.facts", {}, present(words).map((word) => el("span", {}, word)));
const when = (time) => new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(1)}s`;
  const minutes = Math.floor(seconds / 60);
  const two = (number) => String(Math.floor(number % 60)).padStart(2, "0");
  return minutes < 60 ? `${minutes}m${two(seconds)}s` : `${Math.floor(minutes / 60)}h${two(minutes)}m`;
}
