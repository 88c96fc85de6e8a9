// What the page has to tell, in banners above the chat.

import { button, byId, element, iconButton } from "./dom.js";

/** Show `text` until it is dismissed, with a button for each action. Return its banner. */
export function notify(text, actions = {}) {
  const shown = [...byId("notices").children];
  shown.find((banner) => banner.firstChild.textContent === text)?.remove();
  const banner = element("p", { className: "notice" }, element("span", {}, text));
  for (const [label, act] of Object.entries(actions)) {
    banner.append(
      button(label, () => {
        banner.remove();
        act();
      }),
    );
  }
  banner.append(iconButton("cross", "Dismiss", () => banner.remove()));
  byId("notices").append(banner);
  return banner;
}

/** For screen readers alone. */
export function announce(text) {
  byId("announcer").textContent = text;
}
