// Making elements. Strings become text and never markup, which is what keeps a model's names harmless.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

export const errorText = (error) => element("p", { className: "error" }, error.message);

export const product = (sizes) => sizes.reduce((total, size) => total * size, 1);

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
