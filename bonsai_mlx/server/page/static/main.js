// Joins the parts: the address names a chat, and any change redraws the page around it.

import { drawOnChange } from "./state/changes.js";
import { addTurn, newChat, setSystem } from "./state/chat.js";
import { focusComposer, onSend, showComposer } from "./views/composer.js";
import { byId } from "./views/dom.js";
import { add, chats, load, replying, save } from "./state/library.js";
import { notify } from "./views/notices.js";
import { reply, stop } from "./state/reply.js";
import { connect } from "./state/server.js";
import { openSettings, showThinkSwitch, usualSystem } from "./views/settings.js";
import { closeDrawer, focusSearch, showSidebar } from "./views/sidebar.js";
import { showStatus } from "./views/status.js";
import { editLastMessage, follow, showThread } from "./views/thread.js";

const title = byId("title");
let shown;
let begun = false; // A new chat joins the library with its first message.
let addressed; // The id that was last seen in the address, or put there.

function open(id) {
  begun = chats.has(id);
  shown = chats.get(id) ?? newChat();
  if (!begun) setSystem(shown, usualSystem());
}

/** Another tab may have replaced the chat that is shown, or deleted it. */
function current() {
  if (begun && chats.get(shown.id) !== shown) open(shown.id);
  return shown;
}

function draw() {
  const focused = document.activeElement;
  const chat = current();
  const id = begun ? chat.id : "";
  // The chat has just begun, been deleted or become a copy.
  if (id !== addressed) history.replaceState(null, "", `#${(addressed = id)}`);
  document.title = chat.title || "Bonsai";
  if (focused !== title) title.value = chat.title;
  showSidebar(chat);
  showThread(chat);
  showComposer(begun ? chat.id : "new", replying.has(chat));
  showThinkSwitch();
  showStatus(chat);
  if (!focused.checkVisibility()) focusComposer();
}

function introduce() {
  connect().catch((error) => notify(error.message, { "Try again": introduce }));
}

function navigate() {
  open((addressed = location.hash.slice(1)));
  draw();
  closeDrawer();
  focusComposer();
}

function startChat() {
  location.hash = "";
  closeDrawer();
  focusComposer();
}

function send(message) {
  const chat = current();
  addTurn(chat, message);
  if (!begun) add(chat);
  begun = true;
  reply(chat);
  draw();
  follow();
}

function onKey(event) {
  if (event.isComposing || document.querySelector("dialog[open]")) return;
  const key = event.key.toLowerCase();
  const command = event.ctrlKey || event.metaKey;
  if (command && event.shiftKey && key === "o") startChat();
  else if (command && key === "k") focusSearch();
  else if (key === "arrowup" && event.target === byId("prompt") && !event.target.value) {
    editLastMessage();
  } else if (key === "escape" && replying.has(current())) stop(current());
  else if (key === "escape") return closeDrawer();
  else return;
  event.preventDefault();
}

title.onchange = () => {
  current().title = title.value.trim() || current().title;
  save(current());
  focusComposer();
};
byId("new-chat").onclick = startChat;
byId("open-settings").onclick = () => openSettings(current);
byId("stop").onclick = () => stop(current());
onSend(send);

await load();
drawOnChange(draw);
addEventListener("hashchange", navigate);
addEventListener("keydown", onKey);
navigate();
introduce();
