// The plots of one component: its time course, its spectrum and its dependence on echo time.
const [timeCourses, spectra] = await Promise.all([data.courses, data.spectra].map(decodeArray));

/** Plot the time course of a component, in standard deviations. */
function createTimeCoursePlot({ number }) {
  const peak = data.peaks[number - 1];
  const timeCourse = timeCourses.getRow(number - 1).map((value) => value * peak);
  return createPlot({
    ...timePlotDefaults,
    title: "Time course, SD",
    legend: createBandLegend(),
    height: 110,
    yRange: [-peak, peak],
    lines: [{ className: getLabel(number), points: buildPoints(timeCourse, volumeRange) }],
    xLabel: "volume",
  });
}

/** Plot the amplitude spectrum of a component, up to the Nyquist frequency. */
function createSpectrumPlot({ number }) {
  const frequencyRange = [0, 0.5 / data.tr];
  return createPlot({
    title: "Amplitude spectrum, relative to peak",
    height: 92,
    xRange: frequencyRange,
    yRange: [0, 1.05],
    lines: [{ className: getLabel(number), points: buildPoints(spectra.getRow(number - 1), frequencyRange) }],
    thresholds: data.fastHz ? [{ x: data.fastHz, label: "above the BOLD band" }] : [],
    xLabel: "Hz",
  });
}

/** Plot the amplitude of a component in each echo, with the lines that BOLD signal and an artefact would follow. */
function createEchoPlot({ number, echoAmplitudes, figures }) {
  const timesMs = data.echoTimesMs;
  const computeMean = (values) => values.reduce((sum, value) => sum + value) / values.length;
  const meanAmplitude = computeMean(echoAmplitudes);
  const xRange = [0, 1.1 * findMaximum(timesMs)];
  const boldAmplitudes = xRange.map((timeMs) => (meanAmplitude * timeMs) / computeMean(timesMs));
  const points = echoAmplitudes.map((y, index) => ({
    x: timesMs[index],
    y,
    label: `${y.toPrecision(2)}% at ${timesMs[index].toPrecision(3)} ms`,
    onClick() {},
  }));
  const plot = createPlot({
    title: "Amplitude in each echo, % signal change (SD) in its strongest voxels",
    legend: [
      createLegendEntry(getLabel(number), "measured"),
      createLegendEntry("model", "BOLD: proportional to echo time"),
      createLegendEntry("before", "non-BOLD: constant"),
    ],
    height: 130,
    xRange,
    yRange: [Math.min(0, ...echoAmplitudes), 1.1 * findMaximum([...echoAmplitudes, ...boldAmplitudes]) || 1],
    lines: [
      { className: "model", points: buildPoints(boldAmplitudes, xRange) },
      { className: "before", points: buildPoints([meanAmplitude, meanAmplitude], xRange) },
    ],
    scatters: [{ className: getLabel(number), points }],
    xLabel: `echo time, ms${figures.strength < 1 ? ". Near the noise floor, thermal noise also causes a rise." : ""}`,
  });
  plot.id = "echo-plot";
  return plot;
}

/** Show the time course and the spectrum of `component`, with the motion and the task for comparison. */
function renderComponentPlots(component) {
  getElement("traces").replaceChildren(
    createTimeCoursePlot(component),
    data.motion ? createMotionPlot(70) : "",
    data.task.length ? createTaskPlot() : "",
    createSpectrumPlot(component),
    component.echoAmplitudes.length ? createEchoPlot(component) : "",
  );
}
