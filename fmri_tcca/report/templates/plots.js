// SVG plots. Horizontal coordinates are percentages, so a plot fits any width, also in print, without scaling its text.
const PLOT_MARGIN_PX = { top: 6, bottom: 20 };
const MIN_TICK_SPACING_PX = { x: 90, y: 30 };
const IMAGE_BAND_HEIGHT_PX = 8;
const HIT_RADIUS_PX = 16;

/**
 * @typedef {object} PlotOptions
 * @property {string} title
 * @property {number} height In pixels.
 * @property {number[]} xRange Minimum and maximum, in data units.
 * @property {number[]} yRange Minimum and maximum, in data units.
 * @property {boolean} [integerXTicks]
 * @property {boolean} [integerYTicks]
 * @property {string} [xLabel]
 * @property {Element[]} [legend]
 * @property {string} [imageUrl] An image that fills the plot area.
 * @property {object[]} [bands] Each has a `className` and the `indices` to shade on the x axis.
 * @property {object[]} [lines] Each has a `className` and `points` with `x` and `y`.
 * @property {object[]} [scatters] Like `lines`, but each point also has a `label` and an `onClick` handler.
 * @property {object[]} [thresholds] Each has a `label` and either `x` or `y`.
 */

/** Return tick values in a range, at multiples of 1, 2 or 5 times a power of ten. */
function computeTicks([minimum, maximum], maxIntervalCount, integersOnly) {
  const minStep = (maximum - minimum) / Math.max(maxIntervalCount, 1);
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const multiplier = [1, 2, 5, 10].find((factor) => factor * magnitude >= minStep);
  const step = Math.max(multiplier * magnitude, integersOnly ? 1 : 0);
  const firstIndex = Math.ceil(minimum / step);
  const lastIndex = Math.floor(maximum / step + 1e-9);
  const tickCount = lastIndex - firstIndex + 1;
  return Array.from({ length: tickCount }, (_, offset) => Number(((firstIndex + offset) * step).toPrecision(6)));
}

/** Convert `values` to points whose x coordinates are evenly spaced from `start` to `end`. */
function buildPoints(values, [start, end]) {
  const intervalCount = Math.max(values.length - 1, 1);
  return values.map((y, index) => ({ x: start + ((end - start) * index) / intervalCount, y }));
}

/** Return `scaleX` (data units to percent), `scaleY` (data units to pixels), and the plot area's `top` and `bottom`. */
function createScales({ xRange: [xMin, xMax], yRange: [yMin, yMax], height }) {
  const areaHeight = height - PLOT_MARGIN_PX.top - PLOT_MARGIN_PX.bottom;
  const scaleX = (value) => (100 * (value - xMin)) / (xMax - xMin);
  const scaleY = (value) => PLOT_MARGIN_PX.top + ((yMax - value) / (yMax - yMin)) * areaHeight;
  return { scaleX, scaleY, top: scaleY(yMax), bottom: scaleY(yMin) };
}

/** Create the ticks, grid lines and tick labels of a plot that is `width` pixels wide. */
function createAxes(options, width, { scaleX, scaleY, bottom }) {
  const elements = [];
  for (const tick of computeTicks(options.xRange, width / MIN_TICK_SPACING_PX.x, options.integerXTicks)) {
    const x = `${scaleX(tick)}%`;
    elements.push(createSvgElement("line", { class: "tick", x1: x, x2: x, y1: bottom, y2: bottom + 4 }));
    elements.push(createSvgElement("text", { class: "x", x, y: bottom + 16 }, tick));
  }
  if (options.imageUrl) return elements;
  for (const tick of computeTicks(options.yRange, options.height / MIN_TICK_SPACING_PX.y, options.integerYTicks)) {
    const y = scaleY(tick);
    elements.push(createSvgElement("line", { class: "grid", x1: 0, x2: "100%", y1: y, y2: y }));
    elements.push(createSvgElement("text", { class: "y", x: -6, y: y + 4 }, tick));
  }
  return elements;
}

/** Create the nested SVG with the image, bands, lines and markers. It scales with the plot, but its strokes do not. */
function createDataLayer({ imageUrl, bands = [], lines = [], scatters = [], height }, { scaleX, scaleY, top, bottom }) {
  const layer = createSvgElement("svg", { viewBox: `0 0 100 ${height}`, preserveAspectRatio: "none" });
  const appendPath = (className, pathData) => layer.append(createSvgElement("path", { class: className, d: pathData }));
  const formatPoint = ({ x, y }) => `${scaleX(x).toFixed(3)} ${scaleY(y).toFixed(1)}`;
  const formatMarker = (point) => `M${formatPoint(point)}v.01`; // the line cap gives the marker its shape
  const bandBottom = imageUrl ? top + IMAGE_BAND_HEIGHT_PX : bottom; // a full-height band would hide the image
  const formatBand = (index) => {
    const left = scaleX(index - 0.5);
    const right = scaleX(index + 0.5);
    return `M${left} ${top}H${right}V${bandBottom}H${left}z`;
  };

  if (imageUrl) {
    const attributes = { href: imageUrl, y: top, width: 100, height: bottom - top, preserveAspectRatio: "none" };
    layer.append(createSvgElement("image", attributes));
  }
  for (const { className, indices } of bands) appendPath(`band ${className}`, indices.map(formatBand).join(""));
  for (const { className, points } of lines) appendPath(`line ${className}`, `M${points.map(formatPoint).join("L")}`);
  for (const { className, points } of scatters) appendPath(`markers ${className}`, points.map(formatMarker).join(""));
  return layer;
}

/** Create the dashed line and the label of a vertical (`threshold.x`) or horizontal (`threshold.y`) threshold. */
function createThresholdLine(threshold, { scaleX, scaleY, top, bottom }) {
  let endpoints;
  if ("x" in threshold) {
    const x = `${scaleX(threshold.x)}%`;
    endpoints = { x1: x, y1: bottom, x2: x, y2: top };
  } else {
    const y = scaleY(threshold.y);
    endpoints = { x1: 0, y1: y, x2: "100%", y2: y };
  }
  const labelY = Math.max(endpoints.y2 - 3, top + 10);
  const labelPosition = "x" in threshold ? { class: "start", x: endpoints.x2, dx: 4 } : { class: "y", x: "100%", dx: -2 };
  return [
    createSvgElement("line", { class: "threshold", ...endpoints }),
    createSvgElement("text", { ...labelPosition, y: labelY }, threshold.label),
  ];
}

/** Show the `label` of the scatter point nearest to the pointer in `caption`, and call its `onClick` on a click. */
function addPointerHandlers(svg, caption, { scatters = [], xLabel }, { scaleX, scaleY }) {
  const points = scatters.flatMap((scatter) => scatter.points);
  if (!points.length) return;

  /** Return the point nearest to a pointer event, or null if none is within `HIT_RADIUS_PX`. */
  function findNearestPoint(event) {
    const bounds = svg.getBoundingClientRect();
    const getDistance = ({ x, y }) => {
      const deltaX = (scaleX(x) * bounds.width) / 100 + bounds.left - event.clientX;
      const deltaY = scaleY(y) + bounds.top - event.clientY;
      return Math.hypot(deltaX, deltaY);
    };
    const nearest = points.reduce((best, point) => (getDistance(point) < getDistance(best) ? point : best));
    return getDistance(nearest) < HIT_RADIUS_PX ? nearest : null;
  }

  svg.onpointermove = (event) => {
    caption.textContent = findNearestPoint(event)?.label ?? xLabel;
  };
  svg.onclick = (event) => findNearestPoint(event)?.onClick();
}

/**
 * Create a `<figure>` with a plot, whose axes are redrawn when its width changes.
 * @param {PlotOptions} options
 */
function createPlot(options) {
  const { title, height, xLabel = "", legend = [], thresholds = [] } = options;
  const scales = createScales(options);
  const axesGroup = createSvgElement("g");
  const thresholdLines = thresholds.flatMap((threshold) => createThresholdLine(threshold, scales));
  const svg = createSvgElement("svg", { role: "img", "aria-label": title, height });
  svg.append(axesGroup, createDataLayer(options, scales), ...thresholdLines);

  const header = createElement("figcaption", {}, createElement("b", {}, title), ...legend);
  const caption = createElement("small", { class: "x-label" }, xLabel);
  const figure = createElement("figure", { class: "plot" }, header, svg, caption);
  addPointerHandlers(svg, caption, options, scales);
  const resizeObserver = new ResizeObserver(([{ contentRect }]) => {
    axesGroup.replaceChildren(...createAxes(options, contentRect.width, scales));
  });
  resizeObserver.observe(figure);
  return figure;
}

/** Create a legend entry whose colour and marker are set by `className`. */
function createLegendEntry(className, label) {
  return createElement("span", { class: `legend-entry ${className}` }, label);
}

/** Create a horizontal colour bar for `colourMap`, a list of evenly spaced RGB colours. */
function createColourBar(colourMap, minLabel, maxLabel) {
  const colourStops = colourMap.map((colour) => `rgb(${colour})`).join();
  const gradient = createElement("i", { style: `background: linear-gradient(90deg, ${colourStops})` });
  return createElement("span", { class: "colour-bar" }, minLabel, gradient, maxLabel);
}
