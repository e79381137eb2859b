"""A device plugin that hands out names of devices, as the SR-IOV and shared-device plugins do."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

messages, services = grpc.protos_and_services("tests/kube/nodes/device_plugin.proto")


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
    def __init__(self, resource, devices, variables):
        self._resource, self._devices, self._variables = resource, devices, variables

    def GetDevicePluginOptions(self, request, context):
        return messages.Empty()

    def ListAndWatch(self, request, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        yield messages.DeviceList(devices=[{"id": id, "health": "Healthy"} for id in self._devices])
        ended.wait()

    def Allocate(self, request, context):
        granted = (list(container.device_ids) for container in request.containers)
        answers = [{"envs": self._variables(self._resource, devices)} for devices in granted]
        return messages.AllocateResponse(containers=answers)


@contextlib.contextmanager
def device_plugin(node_root, resource, devices, variables=lambda resource, devices: {}):
    directory = node_root / "var/lib/kubelet/device-plugins"
    endpoint = f"{resource.rpartition('/')[2]}.sock"
    server = grpc.server(ThreadPoolExecutor(4))
    services.add_DevicePluginServicer_to_server(_Plugin(resource, devices, variables), server)
    server.add_insecure_port(f"unix:{directory / endpoint}")
    server.start()
    try:
        with grpc.insecure_channel(f"unix:{directory}/kubelet.sock") as channel:
            hello = messages.RegisterRequest(
                version="v1beta1", endpoint=endpoint, resource_name=resource
            )
            services.RegistrationStub(channel).Register(hello, timeout=30)
        yield
    finally:
        server.stop(0).wait()
