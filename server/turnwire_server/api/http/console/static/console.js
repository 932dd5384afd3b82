// Connects the page's events to what they do. Links and forms go through script so that they carry the token.

import { signIn, signOut, token } from "./api.js";
import { say } from "./chat.js";
import { dropAllDrafts, restoreDrafts } from "./drafts.js";
import { submit, submitSelected } from "./forms.js";
import { follow } from "./live.js";
import { clear, go, load, prepare, scrollToStart } from "./page.js";
import { runReport } from "./reports.js";
import { refuseStrayClicks } from "./steady.js";
import { tell } from "./toast.js";

function forget() {
  dropAllDrafts();
  clear();
}

function jumpTo(part) {
  part.focus({ preventScroll: true });
  part.scrollIntoView();
}

document.addEventListener("click", (event) => {
  const { target } = event;
  const link = target.closest("a[href]");
  const wantsNewTab = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey || link?.target;
  if (link && !wantsNewTab) {
    event.preventDefault();
    const address = link.getAttribute("href");
    if (address.startsWith("#")) jumpTo(document.querySelector(address));
    else go(address, link.hasAttribute("data-stay"));
  } else if (target.matches("[data-each]")) {
    submitSelected(target.closest("section"), target.dataset.each);
  } else if (target.id === "sign-out") {
    signOut();
    forget();
  } else if (target.id === "toast") {
    target.hidden = true;
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  event.preventDefault();
  if (form.dataset.rpc) {
    submit(form, event.submitter);
  } else if (form.id === "say") {
    say(form);
  } else if (form.dataset.report) {
    runReport(form);
  } else if (form.id === "sign-in") {
    dropAllDrafts();
    signIn(form.elements.token.value.trim(), form.elements.remember.checked);
    load({ replace: true });
  } else {
    go(`?${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`);
  }
});

document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-pick-all]")) return;
  for (const box of target.closest("section").querySelectorAll("[data-pick]")) box.checked = target.checked;
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && event.target.matches("[data-enter-sends]")) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});

document.addEventListener("page-loaded", ({ detail }) => {
  restoreDrafts(detail.isNew || Boolean(document.getElementById("sign-in")));
  follow(detail.isNew);
});
document.addEventListener("visibilitychange", () => (document.hidden ? follow() : load({ unbidden: true })));
addEventListener("popstate", () => load({ replace: true }));
// Another tab signed out, or in as someone else.
addEventListener("storage", forget);
refuseStrayClicks(() => tell("The page changed under your click, so nothing was done. Look again."));

prepare(document);
// The browser asked for this page with no token.
if (token() && document.getElementById("sign-in")) {
  document.getElementById("sign-in").hidden = true;
  await load({ replace: true });
}
restoreDrafts(true);
follow();
scrollToStart();
