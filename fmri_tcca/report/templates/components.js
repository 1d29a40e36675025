// The component table, and the detail panel of the selected component.
const POSITIVE_COLOUR_MAP = [[235, 110, 10], [255, 235, 140]];
const NEGATIVE_COLOUR_MAP = [[30, 120, 230], [180, 230, 255]];
const MAP_MAX_RMS = 6; // the end of the colour scale, in multiples of the map's root mean square
const SMALL_METRIC_VALUE = 0.05; // a smaller value needs more decimals to be compared with its threshold
const UNCERTAINTY_THRESHOLD = 0.5; // for `doubt`, which is from 0 to 1
// The keys of COMPARATORS and COMPONENT_FILTERS are the option values of the "sort" and "filter" menus.
const COMPARATORS = {
  doubt: (first, second) => second.doubt - first.doubt || compareVariance(first, second),
  variance: compareVariance,
  reason: (first, second) => getClassTitle(first).localeCompare(getClassTitle(second)) || compareVariance(first, second),
  number: (first, second) => first.number - second.number,
};
const COMPONENT_FILTERS = {
  all: () => true,
  signal: ({ number }) => !isNoise(number),
  noise: ({ number }) => isNoise(number),
  doubtful: ({ doubt }) => doubt >= UNCERTAINTY_THRESHOLD,
  changed: ({ number }) => hasPendingEdit(number),
};
const LETTER_SHORTCUTS = {
  j: () => moveSelection(1),
  k: () => moveSelection(-1),
  f: handleToggleLabel,
  m: toggleMapSize,
  u: handleUndo,
};
const EDITING_KEYS = ["f", "u"];
const ARROW_SHORTCUTS = { ArrowRight: LETTER_SHORTCUTS.j, ArrowLeft: LETTER_SHORTCUTS.k };

const maps = await decodeArray(view.maps);
const mapViewer = createViewer(getElement("map-view"));
const rowsByComponent = new Map(data.components.map((component) => [component, createComponentRow(component)]));
let visibleComponents = [];
let selectedComponent = null;

/** Return the fraction of the run's variance that `component` explains. */
function getVarianceFraction(component) {
  return component.figures.variance_share ?? 0;
}

/** Return the displayed name of the class of `component`. */
function getClassTitle({ reason }) {
  return data.reasonTitles[reason];
}

/** Compare two components for sorting by descending variance. */
function compareVariance(first, second) {
  return getVarianceFraction(second) - getVarianceFraction(first);
}

/** Format `fraction` as a percentage with one decimal. */
function formatPercent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}

/** Return the current label of component `number`, which is also its CSS class. */
function getLabel(number) {
  return isNoise(number) ? "noise" : "signal";
}

/** Create the badge that shows a component's label, any partial weight, and whether it has a pending edit. */
function createLabelBadge({ number }) {
  const weight = getCurrentWeight(number);
  const weightSuffix = weight < 1 ? ` ${Math.round(100 * weight)}%` : "";
  const text = isNoise(number) ? `✕ noise${weightSuffix}` : "● signal";
  return createElement("span", { class: getLabel(number) }, text, hasPendingEdit(number) ? ", changed" : "");
}

/** Create the table row of `component`. `renderComponentTable` fills in the label cell. */
function createComponentRow(component) {
  const { number, doubt } = component;
  const button = createElement("button", { type: "button" }, number);
  const contents = [button, "", getClassTitle(component), formatPercent(getVarianceFraction(component)), doubt.toFixed(2)];
  const cells = contents.map((content) => createElement("td", {}, content));
  const row = createElement("tr", { "data-number": number }, ...cells);
  row.onclick = () => selectComponent(component);
  return row;
}

/** Filter, sort and show the table. `pinnedComponents` stay in it even if they no longer match the filter. */
function renderComponentTable(pinnedComponents = []) {
  const filterName = getElement("filter").value;
  const matchesFilter = COMPONENT_FILTERS[filterName] ?? (({ reason }) => reason === filterName);
  const minVariancePercent = Number(getElement("least").value);
  const hasMinVariance = (component) => 100 * getVarianceFraction(component) >= minVariancePercent;
  const isVisible = (component) =>
    pinnedComponents.includes(component) || (matchesFilter(component) && hasMinVariance(component));
  visibleComponents = data.components.filter(isVisible).sort(COMPARATORS[getElement("sort").value]);
  // Replacing the rows loses the keyboard focus, so after an edit it is done only if there are new rows.
  if (!pinnedComponents.length || visibleComponents.length > pinnedComponents.length) {
    const rows = visibleComponents.map((component) => rowsByComponent.get(component));
    getElement("list").tBodies[0].replaceChildren(...rows);
  }
  for (const [component, row] of rowsByComponent) row.cells[1].replaceChildren(createLabelBadge(component));
}

/** Scroll the table by the minimum distance that shows `row`. Unlike `scrollIntoView`, this never scrolls the page. */
function scrollToRow(row) {
  const container = row.closest(".list");
  if (!container) return;
  const minScrollTop = row.offsetTop + row.offsetHeight - container.clientHeight;
  const maxScrollTop = row.offsetTop - getElement("list").tHead.offsetHeight;
  container.scrollTop = clampValue(container.scrollTop, minScrollTop, maxScrollTop);
}

/** Return the text that explains a component's automatic label and its current weight. */
function buildExplanation({ number, explanation, isClassRetained }) {
  const weight = getCurrentWeight(number);
  const isEdited = weight !== getAutomaticWeight(number);
  const sentences = [explanation];
  if (isEdited) sentences.push(`A manual edit overrides this, and ${weight ? "removes" : "retains"} it.`);
  else if (isClassRetained) sentences.push("It is not removed, because --keep-kinds retains this class.");
  if (weight > 0 && weight < 1) {
    const cause = isEdited ? "" : ", because a metric is near its threshold";
    sentences.push(`Only ${Math.round(100 * weight)}% of it is subtracted${cause}.`);
  }
  return sentences.join(" ");
}

/** Format the `value` of the metric `name`; it is undefined if the metric was not computed. */
function formatMetric(name, value) {
  if (name === "variance_share") return formatPercent(value);
  if (value === undefined) return "n/a";
  return value.toFixed(value && Math.abs(value) < SMALL_METRIC_VALUE ? 4 : 2);
}

/** Create the table row of a metric that decided the label of `component`. */
function createThresholdRow(component, { column, condition, is_met: isMet }) {
  const [title, definition] = data.figures[column];
  const header = createElement("th", { scope: "row" }, title, createElement("small", {}, definition));
  const contents = [formatMetric(column, component.figures[column]), condition, isMet ? "yes" : "no"];
  return createElement("tr", {}, header, ...contents.map((content) => createElement("td", {}, content)));
}

/** Show the metrics that decided a component's label with their thresholds, and then all of its metrics. */
function renderMetrics(component) {
  const { figures: metrics, thresholds } = component;
  const table = getElement("grounds");
  table.hidden = !thresholds.length;
  table.tBodies[0].replaceChildren(...thresholds.map((threshold) => createThresholdRow(component, threshold)));

  /** Create the entry of the metric `name`, highlighted if it decided the label. */
  function createEntry(name) {
    const [title, definition] = data.figures[name];
    const value = createElement("b", {}, formatMetric(name, metrics[name]));
    const attributes = thresholds.some(({ column }) => column === name) ? { class: "criterion" } : {};
    const description = createElement("dd", {}, value, ` ${definition}`);
    return createElement("div", attributes, createElement("dt", {}, title), description);
  }

  getElement("figures").replaceChildren(...Object.keys(metrics).map(createEntry));
}

/** Show the thresholded map of the selected component. */
function renderComponentMap({ moveCursorToPeak }) {
  const mapValues = maps.getRow(selectedComponent.number - 1);
  const threshold = Number(getElement("threshold").value);
  const overlay = {
    getColour(voxel) {
      const value = getMapValue(mapValues, voxel) ?? 0;
      if (Math.abs(value) <= threshold) return null;
      const fraction = (Math.abs(value) - threshold) / (MAP_MAX_RMS - threshold);
      return interpolateColour(value > 0 ? POSITIVE_COLOUR_MAP : NEGATIVE_COLOUR_MAP, fraction);
    },
    createCaption: (voxel) => [
      createColourBar(NEGATIVE_COLOUR_MAP.toReversed(), `−${MAP_MAX_RMS}`, `−${threshold}`),
      createColourBar(POSITIVE_COLOUR_MAP, threshold, `${MAP_MAX_RMS} × the map's root mean square`),
      createElement("span", { id: "value" }, `Value ${getMapValue(mapValues, voxel)?.toFixed(1) ?? "none"}`),
    ],
  };
  mapViewer.showOverlay(overlay, moveCursorToPeak ? findPeakVoxel(mapValues) : undefined);
}

/** Plot the metric by which the components are ranked. Autocorrelation is shown with its null distribution. */
function renderRankingPlot() {
  const metric = data.rankingMetric;
  const isAutocorrelation = metric === "autocorrelation";
  const components = data.components.filter(({ figures }) => metric in figures);
  const createPoint = (component) => ({
    x: component.number,
    y: component.figures[metric],
    label: `Component ${component.number}: ${getClassTitle(component)}`,
    onClick() {
      selectComponent(component);
      getElement("detail").scrollIntoView();
    },
  });
  const plot = createPlot({
    title: data.figures[metric][0],
    legend: [createLegendEntry("signal", "signal"), createLegendEntry("noise square", "noise")],
    height: 200,
    xRange: [0, data.components.length + 1],
    integerXTicks: true,
    yRange: [metric === "variance_share" ? 0 : -1, 1],
    scatters: [
      { className: "signal", points: components.filter(COMPONENT_FILTERS.signal).map(createPoint) },
      { className: "noise square", points: components.filter(COMPONENT_FILTERS.noise).map(createPoint) },
    ],
    thresholds: isAutocorrelation ? [{ y: data.chance, label: "95th percentile for white noise" }] : [],
    xLabel: "component",
  });
  getElement("ranking").replaceChildren(plot);
}

/** Show `component` in the detail panel, and highlight its row. */
function selectComponent(component) {
  const isNewSelection = component !== selectedComponent;
  selectedComponent = component;
  getElement("name").textContent = `Component ${component.number}`;
  getElement("label").replaceChildren(createLabelBadge(component));
  getElement("flip").textContent = isNoise(component.number) ? "Keep as signal" : "Mark as noise";
  getElement("why").textContent = buildExplanation(component);
  renderMetrics(component);
  renderComponentMap({ moveCursorToPeak: isNewSelection });
  renderComponentPlots(component);
  for (const [rowComponent, row] of rowsByComponent) row.setAttribute("aria-current", rowComponent === component);
  scrollToRow(rowsByComponent.get(component));
}

/** Render all that depends on the edits, and select component `number` if given. No row leaves the table. */
function renderEditState(number) {
  renderEditFooter();
  renderComponentTable(visibleComponents);
  renderRankingPlot();
  selectComponent(number ? data.components[number - 1] : selectedComponent);
}

/** Move the selection by `offset` rows, or to the first row if the selected component is not in the table. */
function moveSelection(offset) {
  const selectedIndex = visibleComponents.indexOf(selectedComponent);
  const target = visibleComponents[selectedIndex < 0 ? 0 : selectedIndex + offset];
  if (target) selectComponent(target);
}

/** Switch the map between its normal and its enlarged size. */
function toggleMapSize() {
  const isEnlarged = getElement("review").classList.toggle("large");
  getElement("enlarge").textContent = isEnlarged ? "Shrink map" : "Enlarge map";
  getElement("detail").scrollIntoView();
}

/** Toggle the label of the selected component. */
function handleToggleLabel() {
  toggleLabel(selectedComponent.number);
  renderEditState();
}

/** Undo the last edit, and select the component that it affected. */
function handleUndo() {
  renderEditState(undoEdit());
}

/** Apply the sort and filter controls, and select the first row. */
function handleTableInput() {
  renderComponentTable();
  selectComponent(visibleComponents[0] ?? selectedComponent);
}

/**
 * Run a keyboard shortcut. Inputs keep the arrow keys. While a menu or a text field has the focus, no shortcut changes
 * a label, because the user may be typing the name of an option.
 */
function handleKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const arrowAction = event.target.matches("input") ? null : ARROW_SHORTCUTS[event.key];
  const action = LETTER_SHORTCUTS[event.key] ?? arrowAction;
  const isTyping = event.target.matches("select, option, input:not([type=range])");
  if (!action || (isTyping && EDITING_KEYS.includes(event.key))) return;
  event.preventDefault();
  if (event.target.matches("input, select")) event.target.blur();
  action();
}

const reasons = [...new Set(data.components.map(({ reason }) => reason))];
const classOptions = reasons.map((reason) => createElement("option", { value: reason }, getClassTitle({ reason })));
getElement("filter").append(...classOptions.sort((first, second) => first.text.localeCompare(second.text)));
for (const id of ["sort", "filter", "least"]) getElement(id).oninput = handleTableInput;
getElement("threshold").oninput = () => renderComponentMap({ moveCursorToPeak: false });
getElement("flip").onclick = handleToggleLabel;
getElement("enlarge").onclick = toggleMapSize;
getElement("undo").onclick = handleUndo;
getElement("reset").onclick = () => {
  resetEdits();
  renderEditState();
};
addEventListener("storage", () => {
  loadEditState();
  renderEditState();
});
addEventListener("keydown", handleKeyDown);
renderComponentTable();
renderEditState(visibleComponents[0].number);
