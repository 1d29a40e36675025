// Column filters. Each parser converts the query typed under a column header to a predicate on the cell text.
const COMPARISONS = {
  "<": (value, threshold) => value < threshold,
  "<=": (value, threshold) => value <= threshold,
  ">": (value, threshold) => value > threshold,
  ">=": (value, threshold) => value >= threshold,
  "=": (value, threshold) => value === threshold,
};

/** Return the number in `text`, which may have a decimal comma, or NaN if it is empty or not a number. */
function parseNumber(text) {
  return text.trim() ? Number(text.replace("−", "-").replace(",", ".")) : NaN;
}

/** Return a predicate that tests whether the cell text contains `query`, ignoring case. */
function parseTextFilter(query) {
  const substring = query.trim().toLowerCase();
  return (cellText) => cellText.toLowerCase().includes(substring);
}

/**
 * Return a predicate for a `query` such as ">0.3", "<=50%" or "n/a", or null if the query is invalid.
 * It compares the displayed, rounded value, so ">=50%" matches every cell that shows 50%.
 */
function parseNumberFilter(query) {
  const normalisedQuery = query.replaceAll(/\s/g, "").replace("≥", ">=").replace("≤", "<=");
  if (normalisedQuery === "n/a") return (cellText) => cellText === "n/a";
  const [, operator = "=", operand] = normalisedQuery.match(/^([<>]=?|=)?(.*?)%?$/);
  if (!operand) return () => true;
  const threshold = parseNumber(operand);
  if (Number.isNaN(threshold)) return null;
  return (cellText) => COMPARISONS[operator](parseFloat(cellText), threshold);
}
