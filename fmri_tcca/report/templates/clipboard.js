// Copy buttons. The `data-copy` attribute of a button is the id of the element whose text it copies.
const COPY_FEEDBACK_MS = 2000;

/** Return the text of `element`, with a blank line between its paragraphs. */
function getCopyText(element) {
  const paragraphs = [...element.querySelectorAll("p")].map(({ textContent }) => textContent);
  return paragraphs.length ? paragraphs.filter(Boolean).join("\n\n") : element.textContent;
}

/** Make `button` copy its text, or select that text if the browser denies access to the clipboard. */
function addCopyHandler(button) {
  const defaultLabel = button.textContent;
  button.onclick = async () => {
    const source = getElement(button.dataset.copy);
    try {
      await navigator.clipboard.writeText(getCopyText(source));
      button.textContent = "Copied";
    } catch {
      source.closest("details")?.setAttribute("open", "");
      getSelection().selectAllChildren(source);
      button.textContent = "Press Ctrl+C";
    }
    setTimeout(() => (button.textContent = defaultLabel), COPY_FEEDBACK_MS);
  };
}

for (const button of document.querySelectorAll("[data-copy]")) addCopyHandler(button);
