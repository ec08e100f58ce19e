// Runs Graphviz on DOT text, away from the page, and answers with SVG text.

const compiled = WebAssembly.compileStreaming(fetch("graphviz.wasm"));
const BAD_DESCRIPTOR = 8;

onmessage = async ({ data: dot }) => {
  try {
    postMessage({ svg: await render(dot) });
  } catch (error) {
    postMessage({ error: `Graphviz could not lay out the graph: ${error.message}` });
  }
};

async function render(dot) {
  const view = () => new DataView(graphviz.memory.buffer);
  const succeed = () => 0;
  // Graphviz asks a system for little: it has no variables and no files, and what it prints is dropped.
  const system = {
    environ_sizes_get: (count, size) => (view().setUint32(count, 0), view().setUint32(size, 0), 0),
    environ_get: succeed,
    clock_time_get: succeed,
  };
  const calls = new Proxy(system, { get: (known, name) => known[name] ?? (() => BAD_DESCRIPTOR) });
  // A new instance each time, since a failed layout leaves its memory in disorder.
  const { exports: graphviz } = await WebAssembly.instantiate(await compiled, { wasi_snapshot_preview1: calls });

  const memory = (start, length) => new Uint8Array(graphviz.memory.buffer, start, length);
  const stored = (text) => {
    const encoded = new TextEncoder().encode(`${text}\0`);
    const start = graphviz.malloc(encoded.length);
    memory(start).set(encoded);
    return start;
  };
  const length = graphviz.malloc(4);
  const svg = graphviz.graphviz_render(stored(dot), stored("svg"), stored("dot"), length);
  const decoder = new TextDecoder();
  if (!svg) throw new Error(decoder.decode(memory(graphviz.graphviz_last_error(), 200)).split("\0")[0]);
  return decoder.decode(memory(svg, view().getUint32(length, true)));
}
