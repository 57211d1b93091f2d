// Signs in, and keeps the page up to date while it is visible.

import { showTraffic } from "./chart.js";
import { byId, call, token } from "./common.js";
import { offerChoices, openChange, openKey } from "./dialogs.js";
import { showBackends, showChanges, showHealth, showLimits, showReplicas } from "./panels.js";

const REFRESH_MS = 1000;
let timer;
/** Counts the refreshes, so that a late answer cannot replace a newer one. */
let turn = 0;
/** Rows must not move under a button that is being pressed, or under text that is being selected. */
let isPressed = false;

/** `view` is the id of the one to show. */
function switchTo(view) {
  for (const id of ["sign-in", "loading", "dashboard"]) byId(id).hidden = id !== view;
  byId("tools").hidden = byId("health").hidden = view !== "dashboard";
}

function showProblem(text) {
  Object.assign(byId("problem"), { textContent: text, hidden: !text });
  byId("dashboard").classList.toggle("stale", Boolean(text));
}

function signOut(why) {
  turn += 1;
  token.forget();
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  for (const id of ["changes", "limits", "backends", "replicas", "notice", "preview", "key-result"]) byId(id).replaceChildren();
  document.querySelectorAll("form").forEach((form) => form.reset());
  showProblem("");
  switchTo("sign-in");
  byId("sign-in-error").textContent = why;
  byId("token").focus();
}

function show(status) {
  showProblem("");
  switchTo("dashboard");
  showTraffic(status.traffic);
  offerChoices(status);
  showHealth(status);
  // A dialog gives the focus back to the button that opened it, which must still be there.
  if (!isPressed && getSelection().isCollapsed && !document.querySelector("dialog[open]")) {
    [showChanges, showLimits, showBackends, showReplicas].forEach((panel) => panel(status));
  }
}

async function refresh() {
  clearTimeout(timer);
  if (!token.get() || document.hidden) return;
  const own = ++turn;
  try {
    const status = await call("status");
    if (own === turn) show(status);
  } catch (error) {
    if (own !== turn) return;
    if (error.code === "unauthorized") return signOut("That token is wrong.");
    showProblem(`${error.message}. Trying again…`);
  }
  if (own === turn) timer = setTimeout(refresh, REFRESH_MS);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const typed = byId("token").value.trim();
  byId("token").value = "";
  if (!/^[!-~]+$/.test(typed)) return signOut("A token is ASCII without spaces.");
  token.set(typed);
  switchTo("loading");
  refresh();
};
byId("sign-out").onclick = () => signOut("");
byId("new-change").onclick = () => openChange({});
byId("look-up").onclick = () => openKey({});
addEventListener("changed", refresh);
document.addEventListener("visibilitychange", refresh);
addEventListener("pointerdown", () => (isPressed = true));
for (const end of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(end, () => (isPressed = false));

if (token.get()) {
  switchTo("loading");
  refresh();
} else {
  signOut("");
}
