// Fetches the page again every two seconds, and changes only what differs, so that
// the scroll, what is open and what is selected all stay.
"use strict";

const form = document.querySelector("form");
const stale = document.getElementById("stale");
const saved = (name) => `grpclimit ${location.pathname} ${name}`;
const opened = new Set(JSON.parse(sessionStorage.getItem(saved("open"))));
// What was typed may be a credential. It stays in memory only until its label is known.
let question = sessionStorage.getItem(saved("client")) ?? "";
let latest = 0;

function isBeingRead(node) {
  return node.nodeName === "PRE" && !getSelection().isCollapsed && getSelection().containsNode(node, true);
}

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (isBeingRead(old)) return;
  for (const { name } of [...old.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const keyOf = (node) => node.id || node.nodeName;
  const spare = Map.groupBy(old.childNodes, keyOf);
  const updatedChildren = [...fresh.childNodes].map((child) => {
    const kept = spare.get(keyOf(child))?.shift();
    if (kept) morph(kept, child);
    return kept ?? child;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  // Moving a node would drop the selection and the focus, so the order waits while either is in it.
  const inUse = old.contains(getSelection().isCollapsed ? document.activeElement : getSelection().anchorNode);
  updatedChildren.forEach((child, i) => {
    if (old.childNodes[i] !== child && !(inUse && child.parentNode === old)) old.insertBefore(child, old.childNodes[i] ?? null);
  });
}

function reopen() {
  for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
}

async function update() {
  const number = ++latest;
  try {
    const asking = question ? { method: "POST", body: new URLSearchParams({ client: question }) } : {};
    const response = await fetch(location.pathname + location.search, { ...asking, signal: AbortSignal.timeout(5000) });
    const text = await response.text();
    const fresh = new DOMParser().parseFromString(text, "text/html");
    if (number !== latest) return;
    if (!fresh.querySelector("main")) throw new Error(`${response.status} ${text.slice(0, 200)}`);
    for (const part of ["#when", "main"]) morph(document.querySelector(part), fresh.querySelector(part));
    const label = fresh.querySelector("[data-label]")?.dataset.label;
    question = label ?? question;
    sessionStorage.setItem(saved("client"), label ?? "");
    stale.hidden = true;
    reopen();
  } catch (error) {
    stale.textContent = `These figures are not being updated: ${error.message}`;
    stale.hidden = false;
  }
}

function ask(text) {
  question = text.trim();
  form.client.value = "";
  update().then(() => document.querySelector(".answer")?.scrollIntoView({ block: "nearest" }));
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  ask(form.client.value);
});

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.dataset.ask !== undefined) ask(button.dataset.ask);
  if (button?.matches(".copy")) {
    getSelection().selectAllChildren(button.parentNode.querySelector("pre"));
    document.execCommand("copy"); // the clipboard API is only for HTTPS, and admin ports seldom are
  }
});

document.addEventListener("toggle", ({ target }) => {
  target.open ? opened.add(target.id) : opened.delete(target.id);
  sessionStorage.setItem(saved("open"), JSON.stringify([...opened]));
}, true);

reopen();
(async function poll() {
  if (!document.hidden) await update();
  setTimeout(poll, 2000);
})();
