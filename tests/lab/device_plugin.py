"""A device plugin for the lab's kubelets.

Tests start it to hand out names of devices, as the SR-IOV plugin does. Run as a program, it shares
its node's RDMA device files among pods, as k8s-rdma-shared-dev-plugin does.
"""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

messages, services = grpc.protos_and_services("tests/lab/device_plugin.proto")


def sriov_variables(resource, devices):
    name = "PCIDEVICE_" + resource.upper().replace(".", "_").replace("/", "_")
    info = {
        device: {
            "generic": {"deviceID": device},
            "rdma": {
                "rdma_dev": f"mlx5_{device[-1]}",
                "uverbs": f"/dev/infiniband/uverbs{device[-1]}",
            },
        }
        for device in devices
    }
    return {name: ",".join(devices), f"{name}_INFO": json.dumps(info)}


class _Plugin(services.DevicePluginServicer):
    def __init__(self, resource, devices, variables, files):
        self._resource, self._devices, self._variables = resource, devices, variables
        self._files = [
            {"container_path": str(file), "host_path": str(file), "permissions": "rw"}
            for file in files
        ]

    def GetDevicePluginOptions(self, request, context):
        return messages.Empty()

    def ListAndWatch(self, request, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        yield messages.DeviceList(devices=[{"id": id, "health": "Healthy"} for id in self._devices])
        ended.wait()

    def Allocate(self, request, context):
        granted = (list(container.device_ids) for container in request.containers)
        answers = [
            {"envs": self._variables(self._resource, devices), "devices": self._files}
            for devices in granted
        ]
        return messages.AllocateResponse(containers=answers)


@contextlib.contextmanager
def device_plugin(node_root, resource, devices, variables=lambda resource, devices: {}, files=()):
    directory = node_root / "var/lib/kubelet/device-plugins"
    endpoint = f"{resource.rpartition('/')[2]}.sock"
    server = grpc.server(ThreadPoolExecutor(4))
    plugin = _Plugin(resource, devices, variables, files)
    services.add_DevicePluginServicer_to_server(plugin, server)
    server.add_insecure_port(f"unix:{directory / endpoint}")
    server.start()
    try:
        with grpc.insecure_channel(f"unix:{directory}/kubelet.sock") as channel:
            hello = messages.RegisterRequest(
                version="v1beta1", endpoint=endpoint, resource_name=resource
            )
            services.RegistrationStub(channel).Register(hello, timeout=120, wait_for_ready=True)
        yield
    finally:
        server.stop(0).wait()


if __name__ == "__main__":
    shares = [str(number) for number in range(8)]
    with device_plugin(Path("/"), "rdma/hca", shares, files=Path("/dev/infiniband").iterdir()):
        signal.pause()
