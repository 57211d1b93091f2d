// The forms that make a change, and that look a key up.

import { byId, call, count, done, element, span, table } from "./common.js";

const changeForm = byId("change-form");
const keyForm = byId("key-form");
let choices = {};
/** Whether the operator has seen the preview of what the form now says. */
let isPreviewed = false;

export function offerChoices({ limits, routes, gate }) {
  choices = { limit: limits.map((own) => own.name), route: routes, backend: gate.backends.map((own) => own.name) };
}

function open(form, values) {
  form.reset();
  for (const [name, options] of Object.entries(choices)) {
    form.elements[name]?.replaceChildren(...options.map((own) => new Option(own, own)));
  }
  Object.entries(values).forEach(([name, value]) => (form.elements[name].value = value));
  form.dispatchEvent(new Event("input"));
  form.closest("dialog").showModal();
  [...form.querySelectorAll("input:enabled:required")].find((own) => !own.value && values.action)?.focus();
}

/** Runs `work` unless the form is busy, and shows its failure. */
async function attempt(form, work) {
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  form.querySelector(".error").replaceChildren();
  try {
    await work(Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim())));
  } catch (error) {
    form.querySelector(".error").textContent = error.message;
  }
  form.ariaBusy = null;
}

for (const close of document.querySelectorAll("[data-close]")) close.onclick = () => close.closest("dialog").close();

export const openChange = (values) => open(changeForm, values);

function setSubmit(text, isDangerous) {
  Object.assign(byId("change-submit"), { textContent: text, className: isDangerous ? "primary danger" : "primary" });
}

changeForm.oninput = changeForm.elements.action.onchange = () => {
  const action = changeForm.elements.action.value;
  for (const group of changeForm.querySelectorAll("[data-for]")) {
    group.hidden = !group.dataset.for.split(" ").includes(action);
    group.querySelectorAll("input, select").forEach((field) => (field.disabled = group.hidden));
  }
  isPreviewed = false;
  [byId("preview"), byId("change-error")].forEach((own) => own.replaceChildren());
  setSubmit(action === "quota" ? "Preview" : "Apply");
};

async function preview(order) {
  const { hits_everyone: everyone, would_refuse: keys, caveat } = await call("preview", order);
  const columns = [
    ["Key", (key) => element("span.key", key.label)],
    ["Requests", (key) => count(key.admitted + key.refused), "number"],
    ["Refused", (key) => (key.after_seconds ? `in ${span(key.after_seconds)}` : "at once"), "number"],
  ];
  const refused = keys.length
    ? [element("p", "At their pace of the last minute, it would refuse these top keys:"), table(keys, columns)]
    : [element("p.good", "At their pace of the last minute, it would refuse none of the top keys.")];
  if (caveat) refused.push(element("small", `Note: ${caveat}.`));
  const warning = everyone ? [element("p.bad", `Careful: ${everyone}.`)] : [];
  byId("preview").replaceChildren(...warning, ...(order.action === "quota" ? refused : []));
  setSubmit(everyone ? "Apply to everyone" : "Apply", everyone);
  isPreviewed = true;
}

changeForm.onsubmit = (event) => {
  event.preventDefault();
  attempt(changeForm, async (fields) => {
    const order = { ...fields, burst: fields.burst && Number(fields.burst), yes: isPreviewed };
    if (order.action === "quota" && !isPreviewed) return preview(order);
    try {
      const change = await call("changes", order);
      byId("change-dialog").close();
      done(`Applied: ${change.text}`, change);
    } catch (error) {
      if (error.code !== "needs_confirmation") throw error;
      await preview(order);
    }
  });
};

async function lookUp(fields) {
  const key = await call("show", fields);
  const left = key.limit === null ? "is unlimited" : `has ${count(key.remaining)} of ${count(key.limit)} left, and is full in ${span(key.reset_seconds)}`;
  const wait = key.retry_after_seconds === null ? "" : ` for ${span(key.retry_after_seconds)}`;
  const verdict = key.allowed ? "Its next request would pass." : `It is refused as ${key.reason}${wait}.`;
  byId("key-result").replaceChildren(element("strong.key", key.label), ` ${left}. ${verdict} `, ...[key.caveat, key.note].filter(Boolean).map((note) => element("small", `Note: ${note}. `)));
}

export function openKey(values) {
  open(keyForm, values);
  if (values.key) attempt(keyForm, lookUp);
}

keyForm.oninput = () => [byId("key-result"), byId("key-error")].forEach((own) => own.replaceChildren());
keyForm.onsubmit = (event) => {
  event.preventDefault();
  attempt(keyForm, lookUp);
};
byId("key-reset").onclick = () => keyForm.reportValidity() && attempt(keyForm, async (fields) => {
  const answer = await call("reset", fields);
  done(`Done: ${answer.text}`, answer);
  await lookUp(fields);
});
