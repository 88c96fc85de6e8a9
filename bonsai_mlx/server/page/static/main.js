// Joins the parts: the address names a chat, and any change redraws the page around it.

import { drawOnChange } from "./changes.js";
import { addTurn, newChat, setSystem } from "./chat.js";
import { focusComposer, onSend, showComposer } from "./composer.js";
import { byId } from "./dom.js";
import { add, chats, load, replying, save } from "./library.js";
import { notify } from "./notices.js";
import { reply, stop } from "./reply.js";
import { connect } from "./server.js";
import { openSettings, showThinkSwitch, usualSystem } from "./settings.js";
import { closeDrawer, focusSearch, showSidebar } from "./sidebar.js";
import { showStatus } from "./status.js";
import { editLastMessage, follow, showThread } from "./thread.js";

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
  // It has just begun, been deleted or become a copy.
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
