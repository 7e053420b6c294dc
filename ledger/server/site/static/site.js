// Every page works without this script. It never builds markup: what it inserts, the server drew and escaped.
"use strict";

const POLL_MS = 1500;
const root = document.documentElement;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const on = (type, selector, act) =>
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(selector);
    if (target) act(target, event);
  });
const isPlain = (event) => !(event.ctrlKey || event.metaKey || event.altKey || event.shiftKey);

// This runs before the first paint, so the other theme never flashes.
if (localStorage.theme) root.dataset.theme = localStorage.theme;
on("click", "[data-theme-switch]", () => {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
});

const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
function localise(page) {
  for (const time of all("time", page)) time.textContent = clock.format(new Date(time.dateTime));
  return page;
}

/** Returns null for an error, or for the sign-in page once the session has ended. */
async function fetchPage(url) {
  const response = await fetch(url).catch(() => null);
  if (!response?.ok || response.redirected) return null;
  return localise(new DOMParser().parseFromString(await response.text(), "text/html"));
}

// Parts of values, loaded on demand.
on("click", "a[data-expand]", async (link, event) => {
  if (!isPlain(event)) return;
  event.preventDefault();
  if (link.ariaBusy) return;
  link.ariaBusy = "true";
  const value = (await fetchPage(link.href))?.getElementById("value");
  if (!value) return location.assign(link.href);
  const continues = link.parentElement.className === value.firstElementChild.className;
  link.replaceWith(...(continues ? value.firstElementChild : value).childNodes);
});

// The panel beside a tree, a timeline or a file. Where it is hidden, a row is an ordinary link.
let selections = 0;
async function select(row) {
  const turn = ++selections;
  for (const each of all("[data-select]")) each.ariaCurrent = each.dataset.select === row.dataset.select ? "true" : null;
  const url = new URL(location);
  url.searchParams.set("node", row.dataset.select);
  history.replaceState(null, "", url);
  const page = await fetchPage(row.href);
  if (turn !== selections) return;
  if (!page) return location.assign(row.href);
  one("#panel").replaceChildren(page.getElementById("detail"));
  one("#panel").scrollTop = 0;
}
const hasPanel = () => Boolean(one("#panel")?.offsetParent);
on("click", "[data-select]", (row, event) => {
  const opens = event.detail === 0 && row.ariaCurrent; // Enter, on the row that is already shown.
  if (!isPlain(event) || !hasPanel() || opens) return;
  event.preventDefault();
  select(row);
});

// Following a live run.
async function follow() {
  const summary = one("[data-pulse]");
  if (!document.hidden) {
    const response = await fetch(summary.dataset.pulse, { redirect: "manual" }).catch(() => null);
    const badge = one("[data-following]");
    badge.classList.toggle("lost", !response?.ok);
    badge.textContent = response?.ok ? "Following" : "Not following";
    if (response && !response.ok && response.status < 500) return;
    if (response?.ok && (await response.text()) !== summary.dataset.seen) await refresh();
  }
  setTimeout(follow, POLL_MS);
}
async function refresh() {
  const turn = selections;
  const page = await fetchPage(location.href);
  if (!page || turn !== selections) return;
  const focused = document.activeElement.getAttribute("href");
  const wasAtEnd = scrollY > 0 && innerHeight + scrollY >= root.scrollHeight - 40;
  for (const part of all("[data-live]")) {
    const fresh = page.getElementById(part.id);
    // Parts that have not changed keep what the reader has unfolded and scrolled.
    const kept = new Map(all("[data-version]", part).map((each) => [each.dataset.version, each]));
    const scrolled = part.scrollTop;
    for (const each of all("[data-version]", fresh)) each.replaceWith(kept.get(each.dataset.version) ?? each);
    part.replaceWith(fresh);
    fresh.scrollTop = scrolled;
  }
  if (focused) all("[data-row]").find((row) => row.getAttribute("href") === focused)?.focus({ preventScroll: true });
  if (wasAtEnd) scrollTo(0, root.scrollHeight);
}

// The graph: drag or arrow keys to pan; the wheel, a pinch or the buttons to zoom.
function explore(svg) {
  const box = svg.viewBox.baseVal;
  const whole = { width: box.width, height: box.height };
  const scale = () => svg.clientWidth / box.width;
  const fitting = () => Math.min(svg.clientWidth / whole.width, svg.clientHeight / whole.height, 1.15);
  function show(x, y, zoom) {
    [box.width, box.height] = [svg.clientWidth / zoom, svg.clientHeight / zoom];
    [box.x, box.y] = [x - box.width / 2, y - box.height / 2];
  }
  const fit = () => show(whole.width / 2, whole.height / 2, fitting());
  function pan(right, down) {
    box.x += right / scale();
    box.y += down / scale();
  }
  function zoom(factor, x = svg.clientWidth / 2, y = svg.clientHeight / 2) {
    const wanted = Math.min(Math.max(scale() * factor, Math.min(fitting(), 0.2)), 3);
    pan(x, y);
    [box.width, box.height] = [svg.clientWidth / wanted, svg.clientHeight / wanted];
    pan(-x, -y);
  }
  function centre(node, zoom) {
    const { x, y, width, height } = node.getBBox();
    // No further than leaves the view full.
    const within = (middle, seen, size) => (seen > size ? size / 2 : Math.min(Math.max(middle, seen / 2), size - seen / 2));
    const seen = [svg.clientWidth / zoom, svg.clientHeight / zoom];
    show(within(x + width / 2, seen[0], whole.width), within(y + height / 2, seen[1], whole.height), zoom);
  }
  const keys = {
    "+": () => zoom(1.25), "=": () => zoom(1.25), "-": () => zoom(0.8), 0: fit,
    ArrowLeft: () => pan(-80, 0), ArrowRight: () => pan(80, 0), ArrowUp: () => pan(0, -80), ArrowDown: () => pan(0, 80),
  };
  on("click", "[data-zoom]", (button) => keys[button.dataset.zoom]());
  svg.addEventListener("keydown", (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  });
  on("focusin", ".box:focus-visible", (node) => centre(node, Math.max(scale(), 0.8)));
  const inside = (event) => {
    const { left, top } = svg.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  svg.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / (event.ctrlKey ? 100 : 500)), ...inside(event));
  }, { passive: false });

  const pointers = new Map();
  let travelled = 0;
  svg.addEventListener("pointerdown", (event) => {
    pointers.set(event.pointerId, inside(event));
    travelled = 0;
  });
  addEventListener("pointermove", (event) => {
    const [before, now] = [pointers.get(event.pointerId), inside(event)];
    if (!before) return;
    const other = [...pointers.values()].find((each) => each !== before);
    const apart = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
    pointers.set(event.pointerId, now);
    travelled += apart(before, now);
    if (other) zoom(apart(now, other) / (apart(before, other) || 1), ...other);
    else pan(before[0] - now[0], before[1] - now[1]);
  });
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, (event) => pointers.delete(event.pointerId));
  svg.addEventListener("dragstart", (event) => event.preventDefault());
  svg.addEventListener("click", (event) => event.detail && travelled > 5 && event.preventDefault());
  new ResizeObserver(() => (fitting() > 0.6 ? fit() : centre(one(".box.focus"), 0.8))).observe(svg);
}

// Forms.
on("click", "[data-copy]", async (button) => {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  // A page on plain HTTP, other than localhost, has no clipboard.
  const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
});
on("change", "[data-submit-on-change], [data-filters] select", (control) => (control.form ?? control).requestSubmit());
on("submit", "[data-busy]", (form) => Object.assign(one("button", form), { disabled: true, textContent: form.dataset.busy }));
on("formdata", "[data-filters]", (_, { formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});
function countPicks() {
  const count = all("[name=pick]:checked").length;
  for (const button of all("[data-needs-picks]")) button.disabled = count < 1 || count > 2;
  one(".pager")?.classList.toggle("picked", count > 0);
}
on("change", "[name=pick]", countPicks);

// The keyboard.
function step(by) {
  const rows = all("[data-row]");
  const here = rows.includes(document.activeElement) ? document.activeElement : one("[data-row][aria-current]");
  const row = rows[here ? rows.indexOf(here) + by : 0];
  row?.focus();
  if (row?.dataset.select && hasPanel()) select(row);
}
const showKeys = () => one("#keys")?.showModal();
const shortcuts = { "/": () => one("#jump")?.focus(), j: () => step(1), k: () => step(-1), "?": showKeys };
on("click", "[data-keys]", showKeys);
document.addEventListener("keydown", (event) => {
  const types = event.target.matches("input:not([type=checkbox]), select");
  if (types || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(shortcuts, event.key)) return;
  event.preventDefault();
  shortcuts[event.key]();
});

addEventListener("pageshow", countPicks);
document.addEventListener("DOMContentLoaded", () => {
  localise(document);
  if (one("#graph")) explore(one("#graph"));
  if (one("[data-pulse]")) setTimeout(follow, POLL_MS);
  const [query, selected] = [new URL(location).searchParams, one("[data-select][aria-current]")];
  if (query.has("node") && !query.has("from") && selected?.getBoundingClientRect().bottom > innerHeight) {
    selected.scrollIntoView({ block: "center" });
  }
});
