import createClient, { type Client } from "openapi-fetch";
import type { components, paths } from "./schema.js";

export type Schemas = components["schemas"];

export function connect(baseUrl: string, key?: string): Client<paths> {
  return createClient<paths>({ baseUrl, headers: key ? { Authorization: `Bearer ${key}` } : {} });
}

/** The options that send a model or data file as it is. OpenAPI types a file as a string, and the default is JSON. */
export function file(content: Blob | ArrayBuffer | Uint8Array | string) {
  return {
    body: content as string,
    bodySerializer: (body: unknown) => body,
    headers: { "Content-Type": "application/octet-stream" },
  };
}
