// Asks for the state once a second, and says whether what the page shows is live.
"use strict";

const EVERY_MS = 1000;
const PATIENCE_MS = 4000;
const KEY_ITEM = "slotwise-key";
const DRAINING = "The server is draining. It refuses new requests, and exits when the live ones have ended.";

const login = document.querySelector("#login");
const main = document.querySelector("main");
let key = remembered();
let heardAt = null;
let timer = null;

// The key lasts as long as the tab. Where a browser forbids storage, it lasts until a reload.
function remembered(change = () => {}) {
  try {
    change(sessionStorage);
    return sessionStorage.getItem(KEY_ITEM);
  } catch {
    return null;
  }
}

function announce(link, notice = "", alarm = null) {
  pill(document, "#link", link);
  write(document, "#notice", notice);
  const news = link === "live" ? alarm : link;
  document.title = news ? `slotwise: ${news}` : "slotwise";
  main.classList.toggle("stale", link === "unreachable");
  main.hidden = !heardAt;
}

// Null if the server wants another key.
async function fetchState() {
  // A header is bytes, and the server compares those of UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  // No header can hold a control character, so such a key is as good as none.
  const sendable = key && !/[\0-\x08\n-\x1f\x7f]/.test(key);
  const response = await fetch("dashboard/state", {
    headers: sendable ? { Authorization: `Bearer ${bytes}` } : {},
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (response.status === 401) return null;
  if (!response.ok) throw new RangeError(`status ${response.status}`);
  return response.json();
}

function askForKey() {
  heardAt = null;
  announce("locked", key ? "The server refused that key." : "");
  remembered((storage) => storage.removeItem(KEY_ITEM));
  if (!login.hidden) return;
  login.hidden = false;
  login.elements.key.focus();
}

// It goes on behind the key form too, since the server may stop, or come back with no key.
async function poll() {
  const sentKey = key;
  try {
    const state = await fetchState();
    if (state) {
      show(state);
      heardAt = new Date();
      login.hidden = true;
      announce(state.draining ? "draining" : "live", state.draining ? DRAINING : "", alarms(state)[0]?.[0]);
    } else if (sentKey === key) {
      askForKey();
    }
  } catch (error) {
    const cause = error instanceof RangeError ? ` (${error.message})` : "";
    const age = heardAt ? ` The figures below are from ${heardAt.toLocaleString()}.` : "";
    announce("unreachable", `The server does not answer${cause}.${age} Trying again.`);
  }
  clearTimeout(timer);
  timer = setTimeout(poll, EVERY_MS);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  key = login.elements.key.value.trim();
  remembered((storage) => storage.setItem(KEY_ITEM, key));
  login.reset();
  login.hidden = true;
  poll();
});

poll();
