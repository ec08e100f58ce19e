// Calls to the server. Addresses are relative, so the console also works under a proxy's prefix.

import { byId } from "./elements.js";

export const key = () => byId("key").value.trim();

export const modelPath = (model, ending = "") => `v1/models/${model.name}${ending}?version=${model.version}`;

/** One of the routes that exist for this page alone. */
export async function ask(model, ending, query = {}) {
  const parameters = new URLSearchParams({ version: model.version, ...query });
  return (await call(`v1/console/${model.name}${ending}?${parameters}`)).json;
}

/** The reply's JSON and headers. A refusal is thrown, with the problem's detail as its message. */
export async function call(path, options = {}) {
  const headers = authorization();
  let reply, text;
  try {
    reply = await fetch(path, { ...options, headers });
    text = await reply.text();
  } catch {
    throw new Error("The server does not answer.");
  }
  const json = text && /json/.test(reply.headers.get("content-type")) ? parse(text) : {};
  if (reply.ok) return { json, headers: reply.headers };
  const detail = json.detail ?? `The server answered ${reply.status}.`;
  throw new Error(reply.status === 401 ? `${detail} The field for it is at the top right.` : detail);
}

function authorization() {
  const [foreign] = key().match(/[^ -~]/u) ?? [];
  if (foreign) throw new Error(`The API key has the character ${foreign} in it, but keys are plain ASCII.`);
  return key() ? { Authorization: `Bearer ${key()}` } : {};
}

/** JSON.parse, but whole numbers that a double would round keep their digits, where the browser can do that. */
export function parse(text) {
  if (!JSON.rawJSON || !/[^.\d]\d{16}|\d{14}[eE]\+?1\d/.test(text)) return JSON.parse(text);
  const rounded = (value, source) => Number.isInteger(value) && !Number.isSafeInteger(value) && /[\d.]{16}/.test(source);
  return JSON.parse(text, (_, value, { source }) => (rounded(value, source) ? JSON.rawJSON(source) : value));
}
