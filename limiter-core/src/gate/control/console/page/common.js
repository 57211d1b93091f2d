// Calls to the API, and the making of elements. Text from the server only ever becomes text nodes.

const TIMEOUT_MS = 10_000;

export const byId = (id) => document.getElementById(id);
export const count = (number) => Math.round(number).toLocaleString("en-US");

export const token = {
  get: () => sessionStorage.getItem("limiter-token"),
  set: (value) => sessionStorage.setItem("limiter-token", value),
  forget: () => sessionStorage.removeItem("limiter-token"),
};

/** A POST if there is a `body`. A failure has the server's `code`, if it gave one. */
export async function call(name, body) {
  const response = await fetch(`api/${name}`, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${token.get()}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new Error("The service does not answer");
  });
  const answer = await response.json().catch(() => ({}));
  if (response.ok && answer.scope) return answer;
  throw Object.assign(new Error(answer.detail ?? `The service answered ${response.status}`), { code: answer.code });
}

/** `tag` may be followed by classes, as in `td.number`. */
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

/** `name` tells it from all other buttons, for screen readers and for keeping the focus. */
export function button(text, name, onclick) {
  return Object.assign(element("button", text), { type: "button", ariaLabel: name, onclick });
}

/** A column is its heading, a function that gives an item's content, and perhaps a class. */
export function table(items, columns) {
  const cell = (tag, kind, content) => element(kind ? `${tag}.${kind}` : tag, content);
  const heading = ([text, , kind]) => cell("th", kind, kind === "controls" ? element("span.unseen", text) : text);
  const row = (item) => element("tr", columns.map(([, content, kind]) => cell("td", kind, content(item))));
  return element("table", element("thead", element("tr", columns.map(heading))), element("tbody", items.map(row)));
}

/** Replaces the content of `parent`. The button that had the focus keeps it. */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.ariaLabel;
  parent.replaceChildren(...children.flat());
  [...parent.querySelectorAll("button")].find((own) => own.ariaLabel === focused)?.focus({ preventScroll: true });
}

export function span(seconds) {
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

let noticeTimer;

/** Tells what was done, and where, and has the page identity_plans up to date. */
export function done(what, answer) {
  byId("notice").textContent = answer.note ? `${what}; ${answer.note}.` : `${what}, on the whole fleet.`;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => byId("notice").replaceChildren(), 8000);
  dispatchEvent(new Event("changed"));
}
