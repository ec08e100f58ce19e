// The list of models, with the open one's versions.

import { current } from "./current.js";
import { button, byId, element, refill, row, small } from "./elements.js";
import { reporting } from "./notices.js";
import { bytes } from "./numbers.js";
import { call, modelPath } from "./server.js";

let drawnFrom = "";

/** `refresh` is called after a version has been promoted or removed. */
export function showModels(models, refresh) {
  // Only on a change, or a click could fall between two refreshes.
  const source = JSON.stringify([models, current.model?.name, current.model?.version]);
  if (source === drawnFrom) return;
  drawnFrom = source;
  const views = models.flatMap((model) => {
    const { name, version, size, state } = model;
    const isOpen = name === current.model?.name;
    const facts = small(`version ${version} · ${bytes(size)}${state === "ready" ? "" : ` · ${state}`}`);
    const link = element("a", { href: `#${name}`, ariaLabel: name, ariaCurrent: isOpen }, name, facts);
    const versions = isOpen && model.versions.toReversed().map((each) => versionView(model, each, refresh));
    return [link, isOpen && element("div", { id: "versions" }, ...versions)];
  });
  refill(byId("models"), ...views);
}

function versionView({ name, versions, defaultVersion }, { version, created, size, staged }, refresh) {
  const isDefault = version === defaultVersion;
  const action = (text, question, path, options) => {
    const act = reporting("version", async () => {
      if (!confirm(question)) return;
      await call(path, options);
      if (options.method === "DELETE" && location.hash === `#${name}@${version}`) location.hash = name;
      await refresh();
    });
    return button(text, act, { className: "link", ariaLabel: `${text} version ${version}` });
  };
  const promotion = { method: "PUT", body: JSON.stringify({ version }) };
  const loss = versions.length === 1 ? " It is the only one, so the model goes too." : isDefault ? " It is the default." : "";
  const properties = {
    href: `#${name}@${version}`,
    title: `${new Date(created).toLocaleString()} · ${bytes(size)}`,
    ariaLabel: `Open version ${version}`,
    ariaCurrent: version === current.model.version,
    className: "grows",
  };
  return row(
    element("a", properties, `v${version} `, element("span", { className: "faint" }, isDefault ? "default" : staged && "staged")),
    !isDefault &&
      action("Promote", `Make version ${version} of ${name} the default for all its clients?`, `v1/models/${name}/default`, promotion),
    action("Remove", `Remove version ${version} of ${name} for good?${loss}`, modelPath({ name, version }), { method: "DELETE" }),
  );
}
