// Calls to the server. Addresses are relative, so the console also works under a proxy's prefix.

import { byId } from "./elements.js";

export const key = () => byId("key").value.trim();

export const modelPath = (model, ending = "") => `v1/models/${model.name}${ending}?version=${model.version}`;

/** The reply's JSON and headers. A refusal is thrown, with the problem's detail as its message. */
export async function call(path, options = {}) {
  const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
  const reply = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer.");
  });
  const text = await reply.text();
  const json = /json/.test(reply.headers.get("content-type")) ? parse(text) : {};
  if (reply.status === 401) throw new Error("This server needs an API key. Enter one at the top right.");
  if (!reply.ok) throw new Error(json.detail ?? `The server answered ${reply.status}.`);
  return { json, headers: reply.headers };
}

/** JSON.parse, but whole numbers that a double would round keep their digits, where the browser can do that. */
export function parse(text) {
  if (!JSON.rawJSON || !/[^.\d]\d{16}|\d{14}[eE]\+?1\d/.test(text)) return JSON.parse(text);
  const rounded = (value, source) => Number.isInteger(value) && !Number.isSafeInteger(value) && /[\d.]{16}/.test(source);
  return JSON.parse(text, (_, value, { source }) => (rounded(value, source) ? JSON.rawJSON(source) : value));
}
