// Requests as shell commands.

import { key } from "./server.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/**
 * The commands' `text`, and the `files` that must lie in the folder where they run.
 * The key is left as a variable, so that the text is safe to pass on.
 */
export function commandsFor(requests) {
  const [names, preparations, files] = [new Map(), [], []];
  for (const { file, recipe } of requests.flatMap(({ parts }) => parts)) {
    if (names.has(file)) continue;
    let name = file.name;
    while ([...names.values()].includes(name)) name = `other-${name}`;
    names.set(file, name);
    if (recipe) {
      preparations.push(`python -c "import numpy; numpy.save('${name}', ${recipe})"`);
    } else {
      files.push(new File([file], name));
      // A comment would be an error when it is pasted into zsh.
      preparations.push(`test -f ${quoted(`./${name}`)} || echo ${quoted(`Run this in the folder that has ${name}`)} >&2`);
    }
  }
  const commands = requests.map((request) => command(request, names));
  return { text: [...preparations, commands.join("\necho\n")].join("\n"), files };
}

function command({ path, document, parts }, names) {
  const words = [`curl ${quoted(new URL(path, location.href).href)}`];
  if (key()) words.push('-H "Authorization: Bearer $GRAPHMILL_KEY"');
  for (const { name, file } of parts) {
    words.push(`-F ${quoted(`${name}=@"./${names.get(file).replace(/["\\]/g, "\\$&")}"`)}`);
  }
  const json = JSON.stringify(document);
  words.push(parts.length ? `--form-string ${quoted(`request=${json}`)}` : `--data-raw ${quoted(json)}`);
  return words.join(" \\\n  ");
}
