// The parts of the page that list things.

import { button, byId, call, count, done, element, fill, span, table } from "./common.js";
import { openChange, openKey } from "./dialogs.js";

const FIRST_KEYS = 5;
/** The limits whose keys are all shown. */
const expanded = new Set();

const chip = (text, tone, tag = "span") => element(`${tag}.chip${tone ? `.${tone}` : ""}`, text);
const millis = (seconds) => `${count(seconds * 1000)} ms`;
const total = (key) => key.admitted + key.refused;
const sum = (keys, of) => keys.reduce((sum, key) => sum + of(key), 0);

export function showHealth({ gate, replicas, note }) {
  const lag = Math.max(...replicas.map((own) => own.lag_seconds));
  const isShedding = replicas.some((own) => own.shedding);
  const store = !gate.store ? ["Counts in memory"] : gate.store.up ? ["Redis is up", "good"] : ["Redis is down", "bad"];
  const chips = [
    store,
    [replicas.length === 1 ? "1 replica" : `${replicas.length} replicas`],
    [`${isShedding ? "Shedding, lag" : "Lag"} ${millis(lag)}`, isShedding && "bad"],
    new Set(replicas.map((own) => own.rules)).size > 1 && ["Replicas have different rules", "warn"],
  ];
  fill(byId("health"), chips.filter(Boolean).map(([text, tone]) => chip(text, tone, "li")));
  const warnings = [gate.store && note && `Note: ${note}.`, gate.reload_error && `The last reload failed: ${gate.reload_error}`];
  const text = warnings.filter(Boolean).join(" ");
  Object.assign(byId("scope"), { textContent: text, hidden: !text, className: "banner warn" });
}

async function undo({ id }) {
  try {
    const answer = await call("undo", { id });
    done(`Undone: ${answer.text}`, answer);
  } catch (error) {
    done("Nothing was undone", { note: error.message });
  }
}

export function showChanges({ changes }) {
  const columns = [
    ["Change", (own) => [element("span.key", own.text), " ", element("small.key", own.reason), own.problem && element("div.error", `No effect here: ${own.problem}`)]],
    ["Left", (own) => span(own.seconds_left), "number"],
    ["Actions", (own) => element("div.actions", button("Undo", `Undo ${own.text}, ${own.id}`, () => undo(own))), "controls"],
  ];
  fill(byId("changes"), changes.length ? table(changes, columns) : element("p.empty", "None. The service's own rules apply."));
}

function bar(key, most) {
  const part = (name) => {
    const made = element(`span.${name}`);
    made.style.width = `${(100 * key[name]) / most}%`;
    return made;
  };
  return element("div.bar", part("admitted"), part("refused"));
}

function keyButtons(limit, key) {
  const name = (verb) => `${verb} ${key.label} in ${limit}, ${key.handle}`;
  const block = key.who ? { action: "block", who: key.who } : { action: "quota", limit, key: key.handle, rate: "blocked" };
  return element("div.actions",
    button("Look", name("Look up"), () => openKey({ limit, key: key.handle })),
    button("Quota", name("Change the quota of"), () => openChange({ action: "quota", limit, key: key.handle })),
    button("Block", name("Block"), () => openChange(block)));
}

function limitCard(limit, status) {
  const { name, top } = limit;
  const changed = status.changes.filter((own) => own.action === "quota" && own.limit === name);
  const everyone = changed.findLast((own) => !own.key);
  const blocked = new Set(status.changes.filter((own) => own.action === "block").map((own) => own.who));
  const mark = (key) => blocked.has(key.who) ? chip("blocked", "bad")
    : changed.filter((own) => own.key?.handles.includes(key.handle)).slice(-1).map((own) => chip(own.rate, "warn"));
  const head = element("div.head",
    element("div",
      element("h3", name, " ", limit.shadow && chip("shadow", "warn"), everyone && chip(`now ${everyone.rate}`, "warn")),
      element("small", `${limit.quota}, by ${limit.key}`)),
    button("Quota", `Change the quota of ${name}`, () => openChange({ action: "quota", limit: name })),
    !limit.shadow && button("Shadow", `Shadow ${name}`, () => openChange({ action: "shadow", limit: name })));
  if (!top.length) return element("article.card", head, element("p.empty", "No requests in the last minute."));

  const label = (key) => [element("span.key", key.label), " ", !key.who && element("small", key.handle), " ", mark(key), bar(key, total(top[0]))].flat();
  const isExpanded = expanded.has(name);
  const keys = table(isExpanded ? top : top.slice(0, FIRST_KEYS), [
    ["Key", label],
    ["Admitted", (key) => count(key.admitted), "number"],
    [limit.shadow ? "Would refuse" : "Refused", (key) => element(key.refused ? "span.bad" : "span", count(key.refused)), "number"],
    ["Actions", (key) => keyButtons(name, key), "controls"],
  ]);
  const more = top.length > FIRST_KEYS && button(isExpanded ? "Show fewer" : `Show all ${top.length}`, `More or fewer keys of ${name}`, () => {
    if (!expanded.delete(name)) expanded.add(name);
    showLimits(status);
  });
  if (more) Object.assign(more, { className: "more", ariaExpanded: String(isExpanded) });
  return element("article.card", head, keys, more);
}

/** The limits that refuse most come first, and idle ones last. Only a power of ten counts, so that cards seldom jump. */
export function showLimits(status) {
  const rank = ({ top, shadow }) => (top.length ? -Math.ceil(Math.log10(1 + (shadow ? 0 : sum(top, (key) => key.refused)))) : 1);
  const limits = status.limits.toSorted((a, b) => rank(a) - rank(b));
  fill(byId("limits"), limits.length ? limits.map((own) => limitCard(own, status)) : element("p.empty", "This gate has no limits."));
}

export function showBackends({ gate: { backends } }) {
  const states = { closed: ["closed", "good"], half_open: ["probing", "warn"], open: ["open", "bad"] };
  const hold = ({ name, breaker }) =>
    button("Hold", `Hold the breaker of ${name}`, () => openChange({ action: "breaker", backend: name, state: breaker === "closed" ? "open" : "closed" }));
  const columns = [
    ["Backend", (own) => [own.name, " ", own.paused_seconds > 0 && chip(`paused for ${span(own.paused_seconds)}`, "warn")]],
    ["Breaker", (own) => chip(...states[own.breaker])],
    ["Slots", (own) => (own.limit ? `${count(own.in_flight)} of ${count(own.limit)}` : "–"), "number"],
    ["Waiting", (own) => count(own.queued), "number"],
    ["Actions", (own) => element("div.actions", hold(own)), "controls"],
  ];
  fill(byId("backends"), backends.length ? table(backends, columns) : element("p.empty", "This gate has no backends."));
}

export function showReplicas({ replicas, replica }) {
  const name = (own) => [
    own.name, own.name === replica && element("small", " (this one) "),
    own.shedding && chip("shedding", "bad"), ...own.tripped.map((backend) => chip(`${backend} is open`, "bad")),
  ];
  fill(byId("replicas"), table(replicas, [
    ["Replica", name],
    ["Rules", (own) => element("code", own.rules)],
    ["Changes", (own) => count(own.changes), "number"],
    ["Lag", (own) => millis(own.lag_seconds), "number"],
  ]));
}
