# From the repository's root: docker build --file deploy/Dockerfile --tag trimtab:0.1.0 .

# Both base images need the same `python`, at the same path. The build image also needs pip, and its default has a
# compiler, for a dependency with no wheel on this platform.
ARG BUILD_IMAGE=python:3.13-trixie
ARG RUNTIME_IMAGE=python:3.13-slim-trixie

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY libs libs
COPY services services
RUN python -m venv --without-pip /opt/trimtab \
    && pip --python /opt/trimtab install --no-cache-dir --no-compile --constraint constraints.txt . \
    && python -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/trimtab/lib

FROM ${RUNTIME_IMAGE}
# The base image ships no bytecode, and a read-only root cannot cache it at run time.
RUN python -m compileall -q -j 0 --invalidation-mode unchecked-hash \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && install --directory --owner 65532 --group 0 --mode 770 /var/lib/trimtab
COPY --from=build /opt/trimtab /opt/trimtab
ENV PATH=/opt/trimtab/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
WORKDIR /var/lib/trimtab
ENTRYPOINT ["trimtab"]
CMD ["--help"]
