// Upload, evaluate, reduce and fail through the generated client, and print what came back.
import { connect, file, type Schemas } from "./index.js";

export async function drive(url: string, key: string, model: Uint8Array) {
  const client = connect(url, key);
  const params = { path: { name: "typescript" } };
  const uploaded = await client.PUT("/v1/models/{name}", { params, ...file(model) });

  const body: Schemas["EvaluationRequest"] = {
    inputs: { x: { shape: [2, 3], data: [1, 2, 3, 4, 5, 6] } },
    reductions: [{ name: "total", of: "z", op: "Sum" }],
  };
  const { data } = await client.POST("/v1/models/{name}/evaluate", { params, body });
  const wrong = await client.POST("/v1/models/{name}/evaluate", { params, body: { inputs: { x: [[1, 2]] } } });

  const graph: Schemas["Graph"] = {
    version: 1,
    inputs: [{ name: "x", shape: [2] }],
    nodes: [{ name: "y", op: "Negate", inputs: ["x"] }],
    outputs: ["y"],
  };
  const inline = await client.POST("/v1/evaluate", { body: { graph, inputs: { x: [[1, 2]] } } });

  const echo: Schemas["Graph"] = {
    version: 1,
    inputs: [{ name: "x", shape: [], dtype: "string" }],
    nodes: [],
    outputs: ["x"],
  };
  const text = await client.POST("/v1/evaluate", { body: { graph: echo, inputs: { x: { data: ["é"] } } } });
  if (text.data?.outputs.x.data[0] !== "é") throw new Error("A string did not come back.");

  // @ts-expect-error The types know the reductions, so they are more than `any`.
  const _: Schemas["Reduction"] = { name: "total", of: "z", op: "Total" };

  return {
    version: uploaded.data?.version,
    z: data?.outputs.z.data,
    total: data?.reductions.total.data,
    inline: inline.data?.outputs.y.data,
    error: [wrong.error?.status, wrong.error?.code],
  };
}
