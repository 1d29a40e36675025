// Manual classification. The edits are stored in localStorage under this page's path, and are shared between tabs.
// `weights` maps a component number (from 1) to the fraction to subtract. Absent components have the automatic weight.
const editStore = createStore("localStorage", data.paths && `fmri-tcca ${location.pathname} ${data.edits.Fit}`);
const isLocalFile = location.protocol === "file:";
const appliedWeights = data.edits.Weights; // the edits that the output files already include
const componentNumbers = data.components.map(({ number }) => number);
// `history` is the undo stack of `weights`. `offered` has each one whose command was shown since `applied` was stored.
let editState = { applied: appliedWeights, history: [appliedWeights], offered: [] };

/** Return the weight that the automatic classification gave to component `number`. */
function getAutomaticWeight(number) {
  return data.automatic[number - 1];
}

/** Return the weight of component `number` in `weights`, or else its automatic weight. */
function getWeight(weights, number) {
  return weights[number] ?? getAutomaticWeight(number);
}

/** Return the `weights` at the top of the undo stack. */
function getCurrentWeights() {
  return editState.history.at(-1);
}

/** Return the weight of component `number`, including pending edits. */
function getCurrentWeight(number) {
  return getWeight(getCurrentWeights(), number);
}

/** Return whether any fraction of component `number` is subtracted, including pending edits. */
function isNoise(number) {
  return getCurrentWeight(number) > 0;
}

/** Return whether component `number` has an edit that the output files do not include yet. */
function hasPendingEdit(number) {
  return getCurrentWeight(number) !== getWeight(appliedWeights, number);
}

/** Return the numbers of the components whose weight in `weights` differs from the current weight. */
function findChangedComponents(weights) {
  return componentNumbers.filter((number) => getWeight(weights, number) !== getCurrentWeight(number));
}

/** Load the stored edit state, which another tab may have changed. */
function loadEditState() {
  editState = { ...editState, ...editStore.read() };
}

/** Store the edit state, and record that the command for the current weights is now shown. */
function saveEditState() {
  editState.offered.push(getCurrentWeights());
  editStore.write(editState);
}

/** Return `weights` updated with `changes`. A change to the automatic weight deletes the entry. */
function mergeWeights(weights, changes) {
  const merged = { ...weights, ...changes };
  for (const [number, weight] of Object.entries(changes)) {
    if (weight === getAutomaticWeight(number)) delete merged[number];
  }
  return merged;
}

/** Push `weights` onto the undo stack unless they equal the current weights, and store the edit state. */
function pushWeights(weights) {
  if (findChangedComponents(weights).length) editState.history.push(weights);
  saveEditState();
}

/** Toggle component `number` between signal and noise. Toggling twice restores a partial weight. */
function toggleLabel(number) {
  loadEditState();
  const noiseWeight = getWeight(appliedWeights, number) || getAutomaticWeight(number) || 1;
  const newWeight = isNoise(number) ? 0 : noiseWeight;
  pushWeights(mergeWeights(getCurrentWeights(), { [number]: newWeight }));
}

/** Restore the automatic classification, as an edit that can be undone. */
function resetEdits() {
  loadEditState();
  pushWeights({});
}

/** Undo the last edit. Return the number of the first component that it affected, or undefined if there is none. */
function undoEdit() {
  loadEditState();
  if (editState.history.length < 2) return undefined;
  const undoneWeights = editState.history.pop();
  saveEditState();
  return findChangedComponents(undoneWeights)[0];
}

/** Return whether `weights` are those that the output files include. */
function isApplied(weights) {
  return componentNumbers.every((number) => getWeight(weights, number) === getWeight(appliedWeights, number));
}

/**
 * Update the edit state if the result was rewritten since that state was stored.
 * If a command from this page rewrote it, the current labels stay, including any changes made after it was copied.
 * After any other change of the result, only the edits that were pending are carried over.
 */
function rebasePendingEdits() {
  const { applied: previousWeights, offered } = editState;
  if (isApplied(previousWeights)) return;
  const pendingEntries = findChangedComponents(previousWeights).map((number) => [number, getCurrentWeight(number)]);
  const rebasedWeights = mergeWeights(appliedWeights, Object.fromEntries(pendingEntries));
  editState = { ...editState, applied: appliedWeights, offered: [] };
  pushWeights(offered.some(isApplied) ? getCurrentWeights() : rebasedWeights);
}

/** Quote `argument` for a POSIX shell, unless it has only safe characters. */
function quoteShellArgument(argument) {
  if (/^[\w@%+=:,./-]+$/.test(argument)) return argument;
  return `'${argument.replaceAll("'", `'"'"'`)}'`;
}

/** Return the path of this page: absolute for a local file, and otherwise relative to the root of the server. */
function getPagePath() {
  const path = decodeURIComponent(location.pathname);
  const slashBeforeDriveLetter = /^\/(?=[A-Za-z]:\/)/;
  return isLocalFile ? path.replace(slashBeforeDriveLetter, "") : `.${path}`;
}

/**
 * Return the shell command that applies the current edits, or the Python call if the result has no files.
 * Its paths are relative to this page, so a copy of the result never overwrites the original.
 */
function buildApplyCommand() {
  const editsJson = JSON.stringify({ ...data.edits, Weights: getCurrentWeights() });
  if (!data.paths) return `fmri_tcca.apply(image, result, edits=${editsJson})`;
  const paths = data.paths.map((path) => `./${path}`);
  const options = ["--from-report", getPagePath(), "--overwrite", "--edits", editsJson];
  return ["fmri-tcca", "apply", ...paths, ...options].map(quoteShellArgument).join(" ");
}

/** Return the instruction for applying the edits. */
function buildInstruction() {
  if (!data.paths) return "To apply changes, run this in Python and display its result:";
  const directoryClause = isLocalFile ? "" : " in the directory of this page, or in the one that is served";
  return `To apply changes, run this command${directoryClause}, then reload the page:`;
}

/** Download the current labels as a label file in FIX format. */
function downloadLabels() {
  const formatRow = (number) => `${number}, ${isNoise(number) ? "Unclassified noise, True" : "Signal, False"}`;
  const noiseNumbers = componentNumbers.filter(isNoise);
  const lines = [`fit-${data.edits.Fit}`, ...componentNumbers.map(formatRow), `[${noiseNumbers.join(", ")}]`];
  downloadText(data.labelFile, `${lines.join("\n")}\n`);
}

/** Update the footer: the pending edits, the command and the buttons. The methods text also mentions pending edits. */
function renderEditFooter() {
  const pendingCount = componentNumbers.filter(hasPendingEdit).length;
  const storageWarning = pendingCount && !editStore.isAvailable ? "; this browser cannot store the edits" : "";
  getElement("changes").textContent = `${pendingCount} changed${storageWarning}`;
  getElement("methods-addendum").textContent = pendingCount
    ? `[Manual changes to ${formatCount(pendingCount, "component")} are pending, and are not included in the output or in this text.]`
    : "";
  getElement("instruction").textContent = buildInstruction();
  getElement("command").textContent = buildApplyCommand();
  getElement("undo").disabled = editState.history.length < 2;
  getElement("reset").disabled = !findChangedComponents({}).length;
}

loadEditState();
rebasePendingEdits();
getElement("save").onclick = downloadLabels;
