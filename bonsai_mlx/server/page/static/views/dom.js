// The small things that every view is made of.

export const byId = (id) => document.getElementById(id);
export const hasKeyboard = () => matchMedia("(pointer: fine)").matches || !navigator.maxTouchPoints;

/** A child that is a string becomes text, never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Setting the same text again would drop the user's selection, and lay the page out anew. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

export function iconButton(name, title, onclick) {
  return element("button", { type: "button", className: "icon", title, onclick }, icon(name));
}

function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#${name}-icon`);
  svg.append(use);
  return svg;
}

export function copyButton(title, getText) {
  const made = iconButton("copy", title, async () => {
    await copy(getText());
    made.replaceChildren(icon("check"));
    setTimeout(() => made.replaceChildren(icon("copy")), 1500);
  });
  return made;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers hide that from a page that comes from another machine without TLS, as a phone's does.
  const focused = document.activeElement;
  const source = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(source);
  source.select();
  document.execCommand("copy");
  source.remove();
  focused.focus();
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

/** Enter sends, unless it picks an input method's word or is a phone's only way to a new line. */
export function isSendKey(event) {
  const composing = event.isComposing || event.keyCode === 229; // Safari tells only the latter.
  const plain = hasKeyboard() && !event.shiftKey;
  return event.key === "Enter" && !composing && (plain || event.ctrlKey || event.metaKey);
}

/** Have a button open a hidden file input. */
export function onFilesPicked(opener, input, handle) {
  opener.onclick = () => input.click();
  input.onchange = () => {
    handle([...input.files]);
    input.value = ""; // Or the same file could not be picked twice running.
  };
}
