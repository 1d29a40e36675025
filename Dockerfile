# The BIDS App. docs/installation.md has the commands to build and run it.

# This image has a compiler, for any dependency that has no wheel.
FROM python:3.15 AS builder
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY fmri_tcca fmri_tcca
RUN python -m venv /opt/fmri-tcca && /opt/fmri-tcca/bin/pip install --no-cache-dir .

FROM python:3.15-slim
COPY --from=builder /opt/fmri-tcca /opt/fmri-tcca
ENV PATH=/opt/fmri-tcca/bin:$PATH
# Isolated mode ignores PYTHONPATH, which Apptainer passes in from the host.
ENTRYPOINT ["/opt/fmri-tcca/bin/python", "-I", "-m", "fmri_tcca", "bids"]
