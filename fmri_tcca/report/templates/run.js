// Run-level figures: the mask, the map of variance removed, and the time series plots.
const SEQUENTIAL_COLOUR_MAP = [[20, 16, 60], [110, 30, 130], [200, 70, 100], [245, 145, 50], [250, 245, 160]];
const GREY_COLOUR_MAP = [[0, 0, 0], [255, 255, 255]];
const OUTLINE_COLOUR = [255, 170, 40];
const CARPET_MAX_SD = 5; // in noise standard deviations
const HIGH_MOTION_MM = 0.5; // a common criterion, which is drawn if the run was not censored by displacement
const volumeRange = [data.first, data.last];
const volumeBands = [
  { className: "censored", label: "censored volumes", indices: data.censored },
  { className: "outlier", label: "corrupted (outlier) volumes", indices: data.outliers },
].filter(({ indices }) => indices.length);
const timePlotDefaults = {
  xRange: [data.first - 0.5, data.last + 0.5],
  integerXTicks: true,
  height: 92,
  bands: volumeBands,
};

/** Create the legend entries for the shaded volumes. */
function createBandLegend() {
  return volumeBands.map(({ className, label }) => createLegendEntry(`${className} square`, label));
}

/** Return `OUTLINE_COLOUR` if `voxel` is on the mask's boundary in the plane of `axes`, or else null. */
function getOutlineColour(voxel, axes) {
  if (!isInMask(voxel)) return null;
  const isNeighbourInMask = (axis, direction) => isInMask(voxel.with(axis, voxel[axis] + direction * view.stride));
  const isInterior = axes.every((axis) => isNeighbourInMask(axis, 1) && isNeighbourInMask(axis, -1));
  return isInterior ? null : OUTLINE_COLOUR;
}

/** Show the mask's outline on the mean image. */
function renderMaskOutline() {
  createViewer(getElement("mask-view")).showOverlay({
    getColour: getOutlineColour,
    createCaption: () => [createElement("b", {}, "Mask outline")],
  });
}

/** Show the fraction of each voxel's variance that was removed. */
async function renderVarianceMap() {
  const fractions = (await decodeArray(view.shares)).getRow(0);
  createViewer(getElement("share-view")).showOverlay({
    getColour(voxel) {
      const fraction = getMapValue(fractions, voxel);
      return fraction === undefined ? null : interpolateColour(SEQUENTIAL_COLOUR_MAP, fraction);
    },
    createCaption: () => [
      createElement("b", {}, "Variance removed"),
      createColourBar(SEQUENTIAL_COLOUR_MAP, "0%", "100%"),
    ],
  });
}

/** Plot framewise displacement. The y axis has a minimum extent, so that low motion is not magnified. */
function createMotionPlot(height = timePlotDefaults.height) {
  const thresholdMm = data.censorMm ?? HIGH_MOTION_MM;
  const label = data.censorMm ? `censored above ${thresholdMm} mm` : `${thresholdMm} mm, for reference`;
  return createPlot({
    ...timePlotDefaults,
    title: "Framewise displacement, mm",
    height,
    yRange: [0, Math.max(1.05 * findMaximum(data.motion), 2 * thresholdMm)],
    lines: [{ className: "motion", points: buildPoints(data.motion, volumeRange) }],
    thresholds: [{ y: thresholdMm, label }],
  });
}

/** Plot the standardised DVARS by which volumes were censored. */
function createCensoringDvarsPlot({ values, threshold }) {
  return createPlot({
    ...timePlotDefaults,
    title: "Standardised DVARS of the input (about 1 without artefacts)",
    yRange: [0, Math.max(1.05 * findMaximum(values), 1.5 * threshold)],
    lines: [{ className: "motion", points: buildPoints(values, volumeRange) }],
    thresholds: [{ y: threshold, label: `censored above ${threshold}` }],
  });
}

/** Plot the expected response to each task condition. */
function createTaskPlot() {
  return createPlot({
    ...timePlotDefaults,
    title: "Expected task response, relative to peak",
    height: 70,
    yRange: [-0.3, 1.05],
    integerYTicks: true,
    lines: data.task.map((response) => ({ className: "task", points: buildPoints(response, volumeRange) })),
  });
}

/** Plot DVARS before denoising and, if the run was denoised, after it. */
function createDvarsPlot() {
  const stages = ["Before", "After"].filter((stage) => stage in data.dvars);
  const lines = stages.map((stage) => ({
    className: stage.toLowerCase(),
    points: buildPoints(data.dvars[stage], volumeRange),
  }));
  const maxDvars = findMaximum(Object.values(data.dvars).flat());
  return createPlot({
    ...timePlotDefaults,
    title: "DVARS, noise SD",
    yRange: [0, Math.max(1.05 * maxDvars, 3)],
    lines,
    legend: [...lines.map(({ className }) => createLegendEntry(className, className)), ...createBandLegend()],
  });
}

/** Create the carpet plot of `stage` ("Before", "After" or "Removed"). */
async function createCarpetPlot(stage, hasXLabel) {
  const carpet = await decodeArray(data.carpets[stage]);
  const [height, width] = carpet.shape;
  const imageData = new ImageData(width, height);
  for (let pixelIndex = 0; pixelIndex < width * height; pixelIndex++) {
    const grey = 128 + (127 * carpet.getValue(pixelIndex)) / CARPET_MAX_SD;
    imageData.data.set([grey, grey, grey, 255], 4 * pixelIndex);
  }
  const canvas = createElement("canvas", { width, height });
  canvas.getContext("2d").putImageData(imageData, 0, 0);
  return createPlot({
    ...timePlotDefaults,
    title: stage,
    height: 140,
    yRange: [0, 1],
    imageUrl: canvas.toDataURL(),
    legend: [createColourBar(GREY_COLOUR_MAP, `−${CARPET_MAX_SD}`, `${CARPET_MAX_SD} noise SD`)],
    xLabel: hasXLabel ? "volume" : "",
  });
}

/** Show the motion, DVARS, task and carpet plots on a common time axis. */
async function renderTimeSeriesPlots() {
  const stages = ["Before", "After", "Removed"].filter((stage) => stage in data.carpets);
  const carpetPlots = await Promise.all(stages.map((stage) => createCarpetPlot(stage, stage === stages.at(-1))));
  getElement("tracks").append(
    data.motion ? createMotionPlot() : "",
    data.censorDvars ? createCensoringDvarsPlot(data.censorDvars) : "",
    createDvarsPlot(),
    data.task.length ? createTaskPlot() : "",
    ...carpetPlots,
  );
}

if (isVolume) renderMaskOutline();
if (view.shares) await renderVarianceMap();
await renderTimeSeriesPlots();
