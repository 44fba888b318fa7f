// Strings reach the page only as text nodes and attribute values, so no name can become markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, ...rest) => build(document.createElement(tag), ...rest);

export const svg = (tag, ...rest) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

function build(element, { style, ...attributes } = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  // One by one, because the page's policy forbids the style attribute.
  for (const [name, value] of Object.entries(style ?? {})) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.style[name] = value;
  }
  element.append(...children.filter(Boolean));
  return element;
}

/** Replaces only the children that changed, which spares selections and screen readers. */
export function fill(parent, ...children) {
  const wanted = html("div", {}, ...children);
  const present = [...parent.childNodes];
  [...wanted.childNodes].forEach((node) => {
    const old = present.shift();
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  for (const old of present) old.remove();
}

/** Makes these very elements the children. Those that are in place stay, and so keep the focus. */
export function arrange(parent, children) {
  for (const old of [...parent.children]) if (!children.includes(old)) old.remove();
  children.forEach((child, index) => {
    const present = parent.children[index] ?? null;
    if (present !== child) parent.insertBefore(child, present);
  });
}
