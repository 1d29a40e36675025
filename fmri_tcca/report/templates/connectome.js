// The parcels' correlation matrices before and after denoising.
const CORRELATION_COLOUR_MAP = [[33, 102, 172], [247, 247, 247], [178, 24, 43]];
const MISSING_COLOUR = [128, 128, 128];

/** Create a figure of the packed correlation matrix. Pointing at a cell shows its parcels and its value. */
async function createMatrixFigure(title, packedMatrix) {
  const { names, isCovered } = data.connectome;
  const matrix = await decodeArray(packedMatrix);
  const size = names.length;
  const getCorrelation = (row, column) =>
    isCovered[row] && isCovered[column] ? matrix.getValue(row * size + column) : null;

  const imageData = new ImageData(size, size);
  for (let cellIndex = 0; cellIndex < size * size; cellIndex++) {
    const correlation = getCorrelation(Math.floor(cellIndex / size), cellIndex % size);
    const colour =
      correlation === null ? MISSING_COLOUR : interpolateColour(CORRELATION_COLOUR_MAP, (correlation + 1) / 2);
    imageData.data.set([...colour, 255], 4 * cellIndex);
  }
  const canvas = createElement("canvas", { width: size, height: size, role: "img", "aria-label": title });
  canvas.getContext("2d").putImageData(imageData, 0, 0);

  const cellCaption = createElement("small");
  canvas.onpointermove = (event) => {
    const bounds = canvas.getBoundingClientRect();
    const fractions = [(event.clientY - bounds.top) / bounds.height, (event.clientX - bounds.left) / bounds.width];
    const [row, column] = fractions.map((fraction) => clampValue(Math.floor(fraction * size), 0, size - 1));
    cellCaption.textContent = `${names[row]} and ${names[column]}: ${getCorrelation(row, column)?.toFixed(2) ?? "n/a"}`;
  };
  const colourBar = createColourBar(CORRELATION_COLOUR_MAP, "r = −1", "1");
  const header = createElement("figcaption", {}, createElement("b", {}, title), colourBar);
  return createElement("figure", { class: "matrix" }, header, canvas, cellCaption);
}

if (data.connectome) {
  getElement("matrices").append(
    await createMatrixFigure("Before denoising", data.connectome.before),
    await createMatrixFigure("After denoising", data.connectome.after),
  );
}
