// What the user has entered for each model. It stays in this browser, through reloads and new versions.

import { complain, settle } from "./notices.js";

const opened = new Map();
const listeners = [];

export const onChange = (listener) => listeners.push(listener);

export async function draftFor(name) {
  if (!opened.has(name)) opened.set(name, new Draft(name).restore());
  return opened.get(name);
}

class Draft {
  /** By a variable's key: { text, scaling }. A node that is given a value also has { variable, zero }. */
  entries = new Map();
  /** By a variable's key: our copy of a chosen file, and until a reload the file on disk as well. */
  files = new Map();
  originals = new Map();
  gradient = {};
  reductions = [];
  json = "";

  constructor(name) {
    // Several servers may share an origin, under a proxy's prefixes.
    this.place = `draft ${location.pathname} ${name}`;
  }

  entry(key) {
    if (!this.entries.has(key)) this.entries.set(key, {});
    return this.entries.get(key);
  }

  /** The entries of the nodes that are given a value. */
  get given() {
    return [...this.entries.values()].filter(({ variable }) => variable);
  }

  async restore() {
    try {
      const { entries = [], ...rest } = JSON.parse(localStorage.getItem(this.place)) ?? {};
      Object.assign(this, rest, { entries: new Map(entries) });
      this.files = (await withFiles((store) => store.get(this.place))) ?? new Map();
    } catch {
      // Without storage the draft starts empty, and saving it will say why.
    }
    return this;
  }

  changed() {
    const { gradient, reductions, json } = this;
    try {
      localStorage.setItem(this.place, JSON.stringify({ entries: [...this.entries], gradient, reductions, json }));
      settle("draft");
    } catch {
      complain("draft", "The browser has no room to keep this request, so a reload will lose it.");
    }
    for (const listener of listeners) listener();
  }

  /** Without `copy`, the variable has no file any more. */
  async setFile(key, copy, original) {
    for (const [files, file] of [[this.files, copy], [this.originals, original]]) {
      file ? files.set(key, file) : files.delete(key);
    }
    this.changed();
    await this.#keepFiles();
  }

  async clear() {
    Object.assign(this, { gradient: {}, reductions: [], json: "" });
    for (const each of [this.entries, this.files, this.originals]) each.clear();
    this.changed();
    await this.#keepFiles();
  }

  async #keepFiles() {
    await withFiles((store) => store.put(this.files, this.place)).catch(() => {
      complain("draft", "The browser has no room to keep the chosen files, so a reload will lose them.");
    });
  }
}

let database;

async function withFiles(use) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("graphmill");
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction("files", "readwrite");
  const request = use(transaction.objectStore("files"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}
