// The group report: the table of runs, the exclusion controls, and a scatter plot of each metric.
const PAGE_SIZE = 100; // rows rendered at first, so that a table of thousands of runs stays responsive
const DENSE_PLOT_RUN_COUNT = 300; // larger studies get smaller markers
const STATUS_RANKS = { failed: 0, pending: 0.5, warned: 2, edited: 3, done: 4 }; // in sort order
const FLAGGED_RANK = 1;
// By option value of the "filter" menu. Any other option is a status.
const RUN_FILTERS = {
  all: () => true,
  flagged: isFlagged,
  edited: (run) => run.edits > 0,
  "left out": isExcluded,
  kept: (run) => !isExcluded(run),
};

const nameCollator = new Intl.Collator("en", { numeric: true });
data.runs.sort((first, second) => nameCollator.compare(first.name, second.name));
const metrics = data.measures.filter(({ column }) => data.runs.some((run) => run.values[column] !== null));
const nameColumn = {
  title: "Run",
  definition: "The acquisition. Its name links to its report, if there is one.",
  parseFilter: parseTextFilter,
  getText: (run) => run.name,
  getSortKey: (run) => run.name,
  initialDirection: 1,
};
const statusColumn = {
  title: "Status",
  definition: "The outcome of denoising, with any error, warning or reason for a flag.",
  parseFilter: parseTextFilter,
  getText: (run) => [run.status, ...getStatusMessages(run)].join(" "),
  getSortKey: (run) => Math.min(STATUS_RANKS[run.status], isFlagged(run) ? FLAGGED_RANK : Infinity),
  initialDirection: 1,
};
const metricColumns = metrics.map((metric) => ({
  title: metric.title,
  definition: metric.definition,
  parseFilter: parseNumberFilter,
  getText: (run) => formatMetric(run, metric),
  getSortKey: (run) => run.values[metric.column],
  initialDirection: -1,
}));
const columns = [nameColumn, statusColumn, ...metricColumns];
const tableStateStore = createStore("sessionStorage", `fmri-tcca ${location.pathname} view`);
const scrollStore = createStore("sessionStorage", `fmri-tcca ${location.pathname} scroll`);
const thresholdInputs = new Map(); // by column
let sortColumn = statusColumn;
let sortDirection = 1; // 1 is ascending and -1 is descending
let rowLimit = PAGE_SIZE;
let rowsByRun = new Map(); // only the rendered rows

/** Return whether `run` has any quality flag. */
function isFlagged(run) {
  return Object.keys(run.flags).length > 0;
}

/** Return the messages that explain the status and the flags of `run`. */
function getStatusMessages(run) {
  return [...run.notes, ...Object.values(run.flags)];
}

/** Format the value of `metric` for `run`. The metric's `style` is "percent" or a number of decimals. */
function formatMetric(run, { column, style }) {
  const value = run.values[column];
  if (value === null) return "n/a";
  return style === "percent" ? `${(100 * value).toFixed(0)}%` : value.toFixed(style);
}

/** Create a link to the report of an output, or return `text` if it has none. */
function createReportLink({ report }, text) {
  return report ? createElement("a", { href: buildRelativeUrl(report) }, text) : text;
}

/** Return the BIDS entities that distinguish an output from the others of its acquisition. */
function getSpaceLabel({ name }) {
  return name.match(/(?:space|hemi|res|echo|cohort)-[^_]+/g)?.join(" ") ?? "native";
}

/** Create the row header of `run`: its exclusion checkbox, its name, and a link for each space if it has several. */
function createNameCell(run) {
  const attributes = { type: "checkbox", class: "screen", autocomplete: "off", "aria-label": `Exclude ${run.name}` };
  const checkbox = createElement("input", attributes);
  checkbox.disabled = !run.isDenoised;
  checkbox.onchange = () => {
    setManualOverride(run, checkbox.checked);
    renderExclusions();
  };
  const createSpaceLink = (output) => createElement("small", {}, createReportLink(output, getSpaceLabel(output)));
  const spaceLinks = run.outputs.length > 1 ? run.outputs.map(createSpaceLink) : [];
  return createElement("th", { scope: "row" }, checkbox, createReportLink(run.outputs[0], run.name), ...spaceLinks);
}

/** Create the status cell of `run`. `renderExclusions` fills in the exclusion reason. */
function createStatusCell(run) {
  const status = createElement("b", { class: run.status === "done" ? "signal" : "noise" }, run.status);
  const exclusionReason = createElement("small", { class: "exclusion-reason" });
  const messages = getStatusMessages(run).map((message) => createElement("small", {}, message));
  return createElement("td", { class: "status" }, status, exclusionReason, ...messages);
}

/** Create the cell of `metric` for `run`, with an arrow if the value is flagged. */
function createMetricCell(run, metric) {
  const text = formatMetric(run, metric);
  if (!(metric.column in run.flags)) return createElement("td", {}, text);
  return createElement("td", { class: "flag" }, `${metric.highIsBad ? "▲" : "▼"} ${text}`);
}

/** Create the table row of `run`. */
function createRunRow(run) {
  const metricCells = metrics.map((metric) => createMetricCell(run, metric));
  return createElement("tr", {}, createNameCell(run), createStatusCell(run), ...metricCells);
}

/** Update the checkbox and the exclusion reason of each rendered row, and the summary. */
function renderExclusions() {
  for (const [run, row] of rowsByRun) {
    const reason = getExclusionReason(run);
    row.querySelector("input").checked = Boolean(reason);
    row.querySelector(".exclusion-reason").textContent = reason && `Excluded: ${reason}.`;
  }
  getElement("left-out").textContent = summariseExclusions();
  if (getElement("methods-addendum")) getElement("methods-addendum").textContent = describeExclusions();
}

/** Return the runs that match the menu and all column filters. An invalid filter is highlighted and ignored. */
function filterRuns() {
  const filterName = getElement("filter").value;
  let runs = data.runs.filter(RUN_FILTERS[filterName] ?? ((run) => run.status === filterName));
  for (const { filterInput, parseFilter, getText } of columns) {
    const predicate = parseFilter(filterInput.value);
    filterInput.setAttribute("aria-invalid", !predicate);
    if (filterInput.value && predicate) runs = runs.filter((run) => predicate(getText(run)));
  }
  return runs;
}

/** Compare two runs by the sort column. Missing values come last in both directions. */
function compareRuns(firstRun, secondRun) {
  const firstKey = sortColumn.getSortKey(firstRun);
  const secondKey = sortColumn.getSortKey(secondRun);
  const missingOrder = (firstKey === null) - (secondKey === null);
  const ascendingOrder = sortColumn === nameColumn ? nameCollator.compare(firstKey, secondKey) : firstKey - secondKey;
  return missingOrder || sortDirection * ascendingOrder;
}

/** Store the filters and the sort order. Columns are identified by title, since a regenerated page may have others. */
function saveTableState() {
  tableStateStore.write({
    choice: getElement("filter").value,
    typed: Object.fromEntries(columns.map(({ title, filterInput }) => [title, filterInput.value])),
    sortedBy: sortColumn.title,
    direction: sortDirection,
    limit: rowLimit,
  });
}

/** Restore the state that `saveTableState` stored, if there is one. */
function loadTableState() {
  const stored = tableStateStore.read();
  if (!stored) return;
  getElement("filter").value = stored.choice;
  for (const { title, filterInput } of columns) filterInput.value = stored.typed[title] ?? "";
  sortColumn = columns.find(({ title }) => title === stored.sortedBy) ?? sortColumn;
  sortDirection = stored.direction;
  rowLimit = stored.limit;
}

/** State how many runs of the study are shown and match the filters, and list the filters, also for printing. */
function renderFilterSummary(matchCount) {
  const menu = getElement("filter");
  const filters = columns
    .filter(({ filterInput }) => filterInput.value && filterInput.ariaInvalid !== "true")
    .map(({ title, filterInput }) => `${title}: ${filterInput.value}`);
  if (menu.value !== "all") filters.unshift(`${menu.selectedOptions[0].text} runs`);
  getElement("shown").textContent = `${rowsByRun.size} of ${formatCount(data.runs.length, "run")} shown.`;
  getElement("active-filters").textContent = filters.length ? `${matchCount} matching ${filters.join("; ")}.` : "";
  getElement("clear-filters").disabled = !filters.length && !columns.some(({ filterInput }) => filterInput.value);
}

/** Reset the menu and all column filters. */
function clearFilters() {
  getElement("filter").value = "all";
  for (const { filterInput } of columns) filterInput.value = "";
}

/** Store the scroll positions of the page and of the table. */
function saveScrollPosition() {
  const { scrollLeft, scrollTop } = getElement("runs").parentElement;
  scrollStore.write({ page: scrollY, table: [scrollLeft, scrollTop] });
}

/** Restore the scroll positions after going back or reloading. The browser cannot, since the rows do not exist yet. */
function restoreScrollPosition() {
  const stored = scrollStore.read();
  if (!stored) return;
  getElement("runs").parentElement.scrollTo(...stored.table);
  scrollTo(0, stored.page);
}

/** Filter and sort the runs, and show at most `maxRowCount` of them. */
function renderRunTable(maxRowCount = rowLimit) {
  const runs = filterRuns().sort(compareRuns);
  rowsByRun = new Map(runs.slice(0, maxRowCount).map((run) => [run, createRunRow(run)]));
  getElement("runs").tBodies[0].replaceChildren(...rowsByRun.values());
  renderExclusions();
  saveTableState();
  renderFilterSummary(runs.length);
  getElement("more").hidden = runs.length <= maxRowCount;
  const sortOrder = sortDirection > 0 ? "ascending" : "descending";
  for (const column of columns) column.headerCell.setAttribute("aria-sort", column === sortColumn ? sortOrder : "none");
}

/** Build the table header and the list of definitions, and set the `filterInput` and the `headerCell` of each column. */
function initialiseTableHeader() {
  for (const column of columns) {
    const { title, definition } = column;
    const sortButton = createElement("button", { type: "button", class: "screen" }, title);
    sortButton.onclick = () => {
      sortDirection = column === sortColumn ? -sortDirection : column.initialDirection;
      sortColumn = column;
      renderRunTable();
    };
    const attributes = { class: "screen", autocomplete: "off", "aria-label": `Filter by ${title}` };
    column.filterInput = createElement("input", attributes);
    column.filterInput.oninput = () => renderRunTable();
    // Chromium does not repeat a header's buttons on later printed pages.
    const printTitle = createElement("span", { class: "print-title" }, title);
    column.headerCell = createElement("th", { scope: "col", title: definition }, printTitle, sortButton);
    column.headerCell.append(column.filterInput);
    const entry = createElement("div", {}, createElement("dt", {}, title), createElement("dd", {}, definition));
    getElement("definitions").append(entry);
  }
  const table = getElement("runs");
  table.tHead.append(createElement("tr", {}, ...columns.map(({ headerCell }) => headerCell)));
  table.style.setProperty("--print-column-count", metrics.length || 2);
  table.style.setProperty("--print-status-column", Math.max(Math.ceil(metrics.length / 2), 2));
}

/** Add a threshold input for each exclusion rule. */
function initialiseThresholdInputs() {
  for (const { column, title, direction, unit } of EXCLUSION_RULES) {
    // A number input would silently drop a decimal comma in most locales.
    const attributes = { inputmode: "decimal", size: 6, autocomplete: "off", id: `limit-${column}` };
    const input = createElement("input", attributes);
    input.oninput = () => {
      const threshold = parseNumber(input.value);
      input.ariaInvalid = Boolean(input.value.trim()) && !(threshold >= 0);
      setExclusionThreshold(column, threshold >= 0 ? threshold : NaN);
      renderRunTable();
    };
    thresholdInputs.set(column, input);
    getElement("limits").append(createElement("label", {}, `${title} ${direction} `, input, unit));
  }
}

/** Load the stored exclusions, and update the threshold inputs and the table. */
function syncExclusions() {
  loadExclusions();
  for (const [column, input] of thresholdInputs) input.value = exclusionThresholds[column] ?? "";
  renderRunTable();
}

/** Open the report of `run`, or show its row if it has no report. */
function navigateToRun(run) {
  const { report } = run.outputs[0];
  if (report) {
    location.assign(buildRelativeUrl(report));
    return;
  }
  clearFilters();
  nameColumn.filterInput.value = run.name;
  renderRunTable();
  getElement("runs").scrollIntoView();
}

/** Return two scatter series of `metric`: the unflagged runs, with `className`, and the flagged runs. */
function buildMetricScatters(metric, className) {
  const unflagged = { className, points: [] };
  const flagged = { className: "noise square", points: [] };
  for (const [runIndex, run] of data.runs.entries()) {
    const value = run.values[metric.column];
    if (value === null) continue;
    const scatter = metric.column in run.flags ? flagged : unflagged;
    scatter.points.push({
      x: runIndex + 1,
      y: metric.style === "percent" ? 100 * value : value,
      label: `${run.name}: ${formatMetric(run, metric)}`,
      onClick: () => navigateToRun(run),
    });
  }
  return [unflagged, flagged];
}

/** Plot `plotMetrics` across runs: either one metric, or its values before and after denoising. */
function createMetricPlot(title, plotMetrics) {
  const getClassName = (metric) => (metric === plotMetrics.at(-1) ? "after" : "before");
  const scatters = plotMetrics.flatMap((metric) => buildMetricScatters(metric, getClassName(metric)));
  const values = scatters.flatMap(({ points }) => points.map(({ y }) => y));
  const legend = [];
  if (plotMetrics.length > 1) legend.push(createLegendEntry("before", "before"), createLegendEntry("after", "after"));
  const hasFlaggedRuns = scatters.at(-1).points.length > 0;
  if (hasFlaggedRuns) legend.push(createLegendEntry("noise square", "flagged"));
  return createPlot({
    title,
    legend,
    height: 150,
    xRange: [0.5, data.runs.length + 0.5],
    integerXTicks: true,
    yRange: [1.08 * Math.min(0, ...values), 1.08 * Math.max(...values, 0) || 1],
    integerYTicks: plotMetrics[0].style === "0",
    scatters,
    xLabel: "run",
  });
}

/** Name the study after the directory of this page. The file omits it, so that it is the same in any directory. */
function renderTitle() {
  const directoryName = decodeURIComponent(location.pathname.split("/").at(-2));
  if (!directoryName) return;
  getElement("title").textContent = directoryName;
  document.title = `${directoryName} · fmri-tcca`;
}

/** Show one plot for each group of metrics that share a `plot` title. */
function renderMetricPlots() {
  const container = getElement("plots");
  for (const title of new Set(metrics.map(({ plot }) => plot))) {
    const plotMetrics = metrics.filter(({ plot }) => plot === title);
    container.append(createElement("div", { class: "panel" }, createMetricPlot(title, plotMetrics)));
  }
  container.classList.toggle("dense", data.runs.length > DENSE_PLOT_RUN_COUNT);
}

renderTitle();
initialiseTableHeader();
initialiseThresholdInputs();
getElement("filter").onchange = () => renderRunTable();
getElement("clear-filters").onclick = () => {
  clearFilters();
  renderRunTable();
};
getElement("more").onclick = () => {
  rowLimit += 5 * PAGE_SIZE;
  renderRunTable();
};
getElement("save").onclick = downloadExclusions;
getElement("clear").onclick = () => {
  if (!confirm("Clear all manual exclusions and thresholds?")) return;
  clearExclusions();
  syncExclusions();
};
addEventListener("beforeprint", () => renderRunTable(Infinity));
addEventListener("afterprint", () => renderRunTable());
// Another tab may change the exclusions, and a page in the back/forward cache receives no storage events.
addEventListener("storage", syncExclusions);
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) syncExclusions();
});
addEventListener("pagehide", saveScrollPosition);
loadTableState();
syncExclusions();
renderMetricPlots();
restoreScrollPosition();
