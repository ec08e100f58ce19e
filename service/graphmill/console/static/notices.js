// Banners. Each belongs to a cause, such as "find", and goes when that cause is settled.

import { button, byId, element } from "./elements.js";

const banners = new Map();

export function notify(cause, text, className = "") {
  if (banners.get(cause)?.firstChild.textContent === text) return;
  settle(cause);
  const close = button("×", () => settle(cause), { ariaLabel: "Dismiss" });
  banners.set(cause, element("p", { className }, element("span", {}, text), close));
  byId("notices").append(banners.get(cause));
}

export const complain = (cause, text) => notify(cause, text, "error");

export function settle(...causes) {
  for (const cause of causes) {
    banners.get(cause)?.remove();
    banners.delete(cause);
  }
}

/** The same action, whose failure becomes a banner until it is tried again. */
export function reporting(cause, action) {
  return async (...values) => {
    settle(cause);
    try {
      await action(...values);
    } catch (error) {
      complain(cause, error.message);
    }
  };
}
