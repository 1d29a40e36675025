// Run exclusion. The criteria are stored in localStorage under this page's path, and are shared between tabs.
const EXCLUSION_RULES = [
  {
    column: "mean_fd_mm",
    title: "Mean displacement",
    direction: "over",
    unit: " mm",
    describe: (threshold) => `a mean framewise displacement above ${threshold} mm`,
  },
  {
    column: "degrees_of_freedom_left",
    title: "Degrees of freedom left",
    direction: "under",
    unit: "",
    describe: (threshold) => `fewer than ${threshold} remaining degrees of freedom`,
  },
];
const exclusionStore = createStore("localStorage", `fmri-tcca ${location.pathname} excluded`);
let exclusionThresholds = {}; // by column
let manualOverrides = new Map(); // by run name: true to exclude and false to include, regardless of the thresholds

/** Load the stored thresholds and manual overrides, if there are any. */
function loadExclusions() {
  const stored = exclusionStore.read();
  if (!stored) return;
  exclusionThresholds = stored.limits;
  // Earlier versions stored the name of an output instead of that of its acquisition.
  const findRunName = (name) => data.runs.find((run) => run.outputs.some((output) => output.name === name))?.name;
  manualOverrides = new Map(stored.byHand.map(([name, override]) => [findRunName(name) ?? name, override]));
}

/** Store the thresholds and the manual overrides. */
function saveExclusions() {
  exclusionStore.write({ limits: exclusionThresholds, byHand: [...manualOverrides] });
}

/** Return the rules that have a threshold. */
function getActiveRules() {
  return EXCLUSION_RULES.filter(({ column }) => Number.isFinite(exclusionThresholds[column]));
}

/** Return whether `run` violates the threshold of a rule. A missing value violates none. */
function isViolated(run, { column, direction }) {
  const value = run.values[column];
  const threshold = exclusionThresholds[column];
  return value !== null && (direction === "over" ? value > threshold : value < threshold);
}

/** Return a description of each threshold that `run` violates. */
function listViolations(run) {
  const describeViolation = ({ column, title, direction, unit }) =>
    `${title.toLowerCase()} ${run.values[column]}${unit}, ${direction} ${exclusionThresholds[column]}`;
  return getActiveRules()
    .filter((rule) => isViolated(run, rule))
    .map(describeViolation);
}

/** Return the `reason` of `run` in excluded.tsv, or an empty string if the run is included. */
function getExclusionReason(run) {
  if (!run.isDenoised) return run.status === "failed" ? "failed" : "no result";
  const override = manualOverrides.get(run.name);
  if (override === false) return "";
  const manualReasons = override ? ["by hand"] : [];
  return [...manualReasons, ...listViolations(run)].join("; ");
}

/** Return whether `run` is excluded, manually or by a threshold. */
function isExcluded(run) {
  return getExclusionReason(run) !== "";
}

/** Exclude or include `run`. An override that agrees with the thresholds is deleted, so that they apply again. */
function setManualOverride(run, shouldExclude) {
  const violatesThreshold = listViolations(run).length > 0;
  if (shouldExclude === violatesThreshold) manualOverrides.delete(run.name);
  else manualOverrides.set(run.name, shouldExclude);
  saveExclusions();
}

/** Set the exclusion threshold of `column`. NaN disables its rule. */
function setExclusionThreshold(column, threshold) {
  exclusionThresholds[column] = threshold;
  saveExclusions();
}

/** Delete all thresholds and manual overrides. */
function clearExclusions() {
  exclusionThresholds = {};
  manualOverrides = new Map();
  saveExclusions();
}

/** Return the status text with the numbers of runs that are excluded, included manually, or missing a metric. */
function summariseExclusions() {
  const isIncludedManually = (run) => manualOverrides.get(run.name) === false && listViolations(run).length > 0;
  const isMissingMetric = (run) => run.isDenoised && getActiveRules().some(({ column }) => run.values[column] === null);
  const excludedCount = data.runs.filter(isExcluded).length;
  const overriddenCount = data.runs.filter(isIncludedManually).length;
  const missingCount = data.runs.filter(isMissingMetric).length;
  const sentences = [`Excluded: ${excludedCount} of ${formatCount(data.runs.length, "run")}.`];
  if (overriddenCount) sentences.push(`Included manually despite a threshold: ${overriddenCount}.`);
  if (missingCount) sentences.push(`Missing a thresholded metric: ${missingCount}.`);
  if (!exclusionStore.isAvailable) sentences.push("This browser cannot store the exclusions.");
  return sentences.join(" ");
}

/** Return the sentence of the methods text about the denoised runs that are excluded, or an empty string. */
function describeExclusions() {
  const excludedRuns = data.runs.filter((run) => run.isDenoised && isExcluded(run));
  if (!excludedRuns.length) return "";
  const criteria = [];
  for (const rule of getActiveRules()) {
    const count = excludedRuns.filter((run) => isViolated(run, rule)).length;
    if (count) criteria.push(`${rule.describe(exclusionThresholds[rule.column])} (n = ${count})`);
  }
  const manualCount = excludedRuns.filter((run) => manualOverrides.get(run.name)).length;
  if (manualCount) criteria.push(`manual review (n = ${manualCount})`);
  const verb = excludedRuns.length === 1 ? "was" : "were";
  const includedCount = data.runs.filter((run) => !isExcluded(run)).length;
  const reasons = new Intl.ListFormat("en-GB").format(criteria);
  return `Of the denoised runs, ${excludedRuns.length} ${verb} then excluded because of ${reasons}, leaving ${includedCount}.`;
}

/** Escape a cell as the package's TSV writer does, so that names match group.tsv and are never read as formulas. */
function escapeTsvCell(text) {
  const literalText = /^[=+\-@\t\r]/.test(text) ? `'${text}` : text;
  const needsQuotes = /["\t\r\n]/.test(literalText);
  return needsQuotes ? `"${literalText.replaceAll('"', '""')}"` : literalText;
}

/** Download excluded.tsv, which has the name and the reason of each excluded run. */
function downloadExclusions() {
  const rows = data.runs.filter(isExcluded).map((run) => [run.name, getExclusionReason(run)]);
  const lines = [["run", "reason"], ...rows].map((row) => `${row.map(escapeTsvCell).join("\t")}\n`);
  downloadText("excluded.tsv", lines.join(""));
}
