// Describes elements, and brings the page in line with a description. A string only ever becomes text.
// Elements are kept from one render to the next, so focus, scroll and what is being typed are too.

const SVG = "http://www.w3.org/2000/svg";
const CONTROLS = ["input", "select", "textarea"];
const rendered = new WeakMap();

/** `h("a.button.primary", {href}, "Go")`. The properties may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const props = children[0]?.constructor === Object ? { ...children.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return new Description(tag || "div", props, children);
}

class Description {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

export function render(parent, ...children) {
  const wanted = new Map(keyed(children, ""));
  const existing = new Map();
  for (const node of [...parent.childNodes]) {
    const key = rendered.get(node)?.key;
    if (wanted.has(key)) existing.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = existing.get(key) ?? create(parent, child);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, key, child);
  }
}

/** A child is known by its `key`, or else by its place, which an absent sibling does not change. */
function* keyed(children, path) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* keyed(child, `${path}${index}.`);
    else if (child instanceof Description) yield [`${path}${child.props.key ?? index} ${child.tag}`, child];
    else if (child || child === 0) yield [`${path}${index}`, String(child)];
  }
}

function create(parent, child) {
  if (typeof child === "string") return document.createTextNode("");
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function update(node, key, child) {
  const before = rendered.get(node)?.props ?? {};
  rendered.set(node, { key, props: child.props });
  if (typeof child === "string") {
    if (node.data !== child) node.data = child;
    return;
  }
  const { props, tag } = child;
  const isControl = CONTROLS.includes(tag);
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (value === before[name] || name === "key" || name === "follows" || (isControl && name === "value")) continue;
    if (name.startsWith("on")) node[name] = value && ((event) => void value(event)); // False would cancel it.
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  const isAtEnd = props.follows && node.scrollHeight - node.scrollTop - node.clientHeight < 8;
  render(node, ...child.children);
  // The attribute `value` would only set a default, which stops counting once the user has typed.
  if (isControl && props.value !== undefined && node.value !== props.value) node.value = props.value;
  if (isAtEnd) node.scrollTop = node.scrollHeight;
}
