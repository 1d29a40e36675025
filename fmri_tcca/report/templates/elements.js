// The embedded data and DOM helpers. Strings are always inserted as text nodes, never parsed as HTML.
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const data = JSON.parse(getElement("data").textContent);

/** Return the element with the given `id`. */
function getElement(id) {
  return document.getElementById(id);
}

/** Set `attributes` on `element`, append `children` to it, and return it. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Create an HTML element. Each of `children` is a node or a value to insert as text. */
function createElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElement(tagName), attributes, children);
}

/** Create an SVG element. Each of `children` is a node or a value to insert as text. */
function createSvgElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tagName), attributes, children);
}

/** Download `text` as a file named `filename`. */
function downloadText(filename, text) {
  const url = URL.createObjectURL(new Blob([text]));
  createElement("a", { href: url, download: filename }).click();
}

/** Convert a relative POSIX path to a URL relative to this page. */
function buildRelativeUrl(relativePath) {
  const segments = relativePath.split("/").map(encodeURIComponent);
  return `./${segments.join("/")}`;
}

/** Return `count` followed by the singular or plural of `noun`. */
function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

/** Limit `value` to the interval from `minimum` to `maximum`. */
function clampValue(value, minimum, maximum) {
  return Math.min(Math.max(value, minimum), maximum);
}

/**
 * Decode an embedded array. `bytes` holds deflated int8 values in base64, and `scale` is their quantisation step.
 * Resolve to its `shape`, `getValue(flatIndex)` and `getRow(rowIndex)`.
 */
async function decodeArray({ bytes, shape, scale }) {
  const compressed = Uint8Array.from(atob(bytes), (character) => character.charCodeAt(0));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const quantised = new Int8Array(await new Response(stream).arrayBuffer());
  const columnCount = shape.at(-1);
  return {
    shape,
    getValue: (flatIndex) => quantised[flatIndex] * scale,
    getRow(rowIndex) {
      const row = quantised.subarray(rowIndex * columnCount, (rowIndex + 1) * columnCount);
      return Array.from(row, (value) => value * scale);
    },
  };
}
