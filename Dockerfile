# One image for the operator, the servers, the CSI driver and jobs that want the client.
FROM debian:bookworm-slim AS base
# pyverbs comes from Debian, which builds it against the same rdma-core as the drivers.
# The CSI driver confines each mount's process with bubblewrap.
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3 python3-pyverbs ibverbs-providers libcap2-bin \
      bubblewrap ca-certificates libfuse3-3 \
 && apt-get clean && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --home-dir /tmp crail

FROM base AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3-pip \
 && apt-get clean \
 && python3 -m venv --system-site-packages --without-pip /opt/crail
WORKDIR /src
# The dependencies get a layer of their own, so that a change of code rebuilds in seconds.
# The asyncio half of the kubernetes client is unused, and a quarter of their size.
COPY pyproject.toml .
RUN python3 -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = project["optional-dependencies"]; \
print(*project["dependencies"], *extras["operator"], *extras["hdf5"], *extras["s3"], \
*extras["mount"], *extras["csi"], sep="\n")' >requirements.txt \
 && /opt/crail/bin/python3 -m pip install --no-cache-dir --ignore-installed -r requirements.txt \
 && rm -rf /opt/crail/lib/python3*/site-packages/kubernetes/aio
COPY README.md .
COPY runtime runtime
COPY operator operator
RUN /opt/crail/bin/python3 -m pip install --no-cache-dir --no-deps .

FROM base
COPY --from=build /opt/crail /opt/crail
# A user other than root can lock memory only through a program with this file capability. Such a
# program cannot start without IPC_LOCK, so it is a copy that RDMA pods alone use.
RUN cp /usr/bin/python3 /opt/crail/bin/python3-rdma \
 && setcap cap_ipc_lock+ep /opt/crail/bin/python3-rdma
ENV PATH=/opt/crail/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
CMD ["crail", "--help"]
