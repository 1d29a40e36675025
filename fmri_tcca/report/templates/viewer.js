// The slice viewer: three orthogonal planes of a volume, or one image of a surface, with an overlay and a cursor.
// A `voxel` is [i, j, k] on the grid `view.shape`. The background and the mask are subsampled by `view.stride`.
// Maps are averaged over cubic bins of `view.bin` voxels a side, and hold one value for each bin that is in the mask.
const view = data.view;
const isVolume = view.kind === "volume";
const [background, mask, binMask] = await Promise.all([view.background, view.mask, view.covered].map(decodeArray));
const BACKGROUND_GAMMA = 0.7;
const BACKGROUND_MAX_GREY = 205;
// `axes` are the horizontal and the vertical axis; `orientationLabels` are for the left and the right edge.
const PLANES = [
  { axes: [1, 2], orientationLabels: ["P", "A"], name: "Sagittal" },
  { axes: [0, 2], orientationLabels: ["L", "R"], name: "Coronal" },
  { axes: [0, 1], orientationLabels: ["L", "R"], name: "Axial" },
].filter(({ axes }) => axes.every((axis) => view.shape[axis] > 1));
const { binIndices, valueIndices } = buildBinIndex();

/** Return `binIndices` (the flat bin index of each map value) and its inverse `valueIndices` (-1 outside the mask). */
function buildBinIndex() {
  const binCount = binMask.shape.reduce((product, size) => product * size);
  const binIndices = [];
  const valueIndices = new Int32Array(binCount).fill(-1);
  for (let binIndex = 0; binIndex < binCount; binIndex++) {
    if (!binMask.getValue(binIndex)) continue;
    valueIndices[binIndex] = binIndices.length;
    binIndices.push(binIndex);
  }
  return { binIndices, valueIndices };
}

/** Return the row-major index of `voxel` in an array of the given shape that is downsampled by `factor`. */
function getFlatIndex(voxel, [, sizeY, sizeZ], factor) {
  const i = Math.floor(voxel[0] / factor);
  const j = Math.floor(voxel[1] / factor);
  const k = Math.floor(voxel[2] / factor);
  return (i * sizeY + j) * sizeZ + k;
}

/** Return whether `voxel` is inside both the grid and the mask. */
function isInMask(voxel) {
  const isInGrid = voxel.every((index, axis) => index >= 0 && index < view.shape[axis]);
  return isInGrid && mask.getValue(getFlatIndex(voxel, mask.shape, view.stride)) !== 0;
}

/** Return the value of a map at `voxel`, or undefined outside the mask. */
function getMapValue(mapValues, voxel) {
  if (!isInMask(voxel)) return undefined;
  const binIndex = getFlatIndex(voxel, binMask.shape, view.bin);
  return mapValues[valueIndices[binIndex]];
}

/** Return the RGB colour at `fraction` (clamped to 0 to 1) of `colourMap`, by linear interpolation. */
function interpolateColour(colourMap, fraction) {
  const position = clampValue(fraction, 0, 1) * (colourMap.length - 1);
  const lowerColour = colourMap[Math.floor(position)];
  const upperColour = colourMap[Math.ceil(position)];
  return lowerColour.map((value, channel) => value + (position % 1) * (upperColour[channel] - value));
}

/** Return the central voxel of the bin whose sum with its six neighbours has the largest magnitude. */
function findPeakVoxel(mapValues) {
  const [, sizeY, sizeZ] = binMask.shape;
  const offsets = [0, 1, -1, sizeZ, -sizeZ, sizeY * sizeZ, -sizeY * sizeZ];
  const getBinValue = (binIndex) => mapValues[valueIndices[binIndex]] ?? 0;
  const sumNeighbourhood = (binIndex) => offsets.reduce((sum, offset) => sum + getBinValue(binIndex + offset), 0);
  const magnitudes = binIndices.map((binIndex) => Math.abs(sumNeighbourhood(binIndex)));
  const peakIndex = binIndices[magnitudes.indexOf(findMaximum(magnitudes))];
  const peakBin = [Math.floor(peakIndex / sizeY / sizeZ), Math.floor(peakIndex / sizeZ) % sizeY, peakIndex % sizeZ];
  const centreOffset = Math.floor(view.bin / 2);
  return peakBin.map((index, axis) => Math.min(index * view.bin + centreOffset, view.shape[axis] - 1));
}

/** Return the maximum of `values` and 0. Spreading a long array into `Math.max` would overflow the call stack. */
function findMaximum(values) {
  return values.reduce((maximum, value) => Math.max(maximum, value), 0);
}

/** Return the three `coordinates` transformed by the 4 × 4 `affine`. */
function applyAffine(affine, coordinates) {
  return affine.slice(0, 3).map((row) => coordinates.reduce((sum, value, axis) => sum + row[axis] * value, row[3]));
}

/** Return the position of `voxel` as indices of the file, whose axes may differ from the display's, and in mm. */
function describeCursor(voxel) {
  const indices = applyAffine(view.indexAffine, voxel).map(Math.round);
  const coordinatesMm = applyAffine(view.affine, indices).map((value) => value.toFixed(1));
  return `Voxel ${indices.join(", ")} of the file; x, y, z = ${coordinatesMm.join(", ")} mm`;
}

/** Draw the slice along `axes` through `cursor`. The background shows where `getColour(voxel, axes)` is null. */
function drawSlice(canvas, axes, cursor, getColour) {
  const { width, height } = canvas;
  const [horizontalAxis, verticalAxis] = axes;
  const imageData = new ImageData(width, height);
  const voxel = [...cursor];
  for (let pixelIndex = 0; pixelIndex < width * height; pixelIndex++) {
    voxel[horizontalAxis] = pixelIndex % width;
    voxel[verticalAxis] = height - 1 - Math.floor(pixelIndex / width);
    const intensity = background.getValue(getFlatIndex(voxel, background.shape, view.stride));
    const grey = BACKGROUND_MAX_GREY * intensity ** BACKGROUND_GAMMA;
    const colour = getColour(voxel, axes) ?? [grey, grey, grey];
    imageData.data.set([...colour, 255], 4 * pixelIndex);
  }
  canvas.getContext("2d").putImageData(imageData, 0, 0);
}

/** Create the `container` and the `canvas` for one of `PLANES`, with the aspect ratio of the slice in millimetres. */
function createPane({ axes, orientationLabels, name }) {
  const [width, height] = axes.map((axis) => view.shape[axis]);
  const aspectRatio = (width * view.sizes[axes[0]]) / (height * view.sizes[axes[1]]);
  const description = isVolume ? `${name} slice` : "Map";
  const canvas = createElement("canvas", { width, height, role: "img", "aria-label": description });
  const labels = isVolume ? orientationLabels.map((label) => createElement("b", {}, label)) : [];
  const attributes = { class: `pane ${view.kind}`, style: `--aspect-ratio: ${aspectRatio}` };
  return { axes, canvas, container: createElement("div", attributes, canvas, ...labels) };
}

/**
 * Append a viewer to `parent`, and return an object with the method `showOverlay(overlay, cursor)`.
 * An overlay has `getColour(voxel, axes)` and `createCaption(voxel)`. The cursor does not move if it is omitted.
 */
function createViewer(parent) {
  let cursor = view.shape.map((size) => Math.floor(size / 2));
  let overlay = null;
  const panes = PLANES.map(createPane);
  const caption = createElement("figcaption");

  /** Draw the slices, the crosshairs and the caption at the cursor. */
  function renderViewer() {
    for (const { axes, canvas, container } of panes) {
      drawSlice(canvas, axes, cursor, overlay.getColour);
      container.style.setProperty("--cursor-x", `${(100 * (cursor[axes[0]] + 0.5)) / canvas.width}%`);
      container.style.setProperty("--cursor-y", `${100 - (100 * (cursor[axes[1]] + 0.5)) / canvas.height}%`);
    }
    caption.replaceChildren(...overlay.createCaption(cursor));
    if (isVolume) caption.append(createElement("span", { class: "cursor" }, describeCursor(cursor)));
  }

  /** Move the cursor to the voxel under the pointer, if a button is pressed. */
  function moveCursor({ axes, container }, event) {
    if (!event.buttons) return;
    const bounds = container.getBoundingClientRect();
    const fractions = [(event.clientX - bounds.left) / bounds.width, (bounds.bottom - event.clientY) / bounds.height];
    for (const [index, axis] of axes.entries()) {
      const size = view.shape[axis];
      cursor[axis] = clampValue(Math.floor(fractions[index] * size), 0, size - 1);
    }
    renderViewer();
  }

  for (const pane of panes) {
    pane.container.onpointerdown = pane.container.onpointermove = (event) => moveCursor(pane, event);
  }
  const paneRow = createElement("div", { class: "panes" }, ...panes.map(({ container }) => container));
  parent.append(createElement("figure", { class: "viewer" }, paneRow, caption));
  return {
    showOverlay(newOverlay, newCursor = cursor) {
      overlay = newOverlay;
      cursor = newCursor;
      renderViewer();
    },
  };
}
