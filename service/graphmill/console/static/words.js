// The tokens that a request's text becomes, as words.

import { current } from "./current.js";
import { ask } from "./server.js";

/** Few enough for an address. */
const IDS_PER_CALL = 500;

/** Those of the first text, padding included. */
export async function wordsOf(request) {
  const { shape, data } = await request.fetchValue(current.hints.tokens);
  const [ids, words] = [data.slice(0, shape.at(-1)), []];
  for (let start = 0; start < ids.length; start += IDS_PER_CALL) {
    words.push(...(await ask(request.model, "/words", { ids: ids.slice(start, start + IDS_PER_CALL) })).words);
  }
  return words;
}
