"""The messages of CSI 1 and of the kubelet's plugin registration, with only the fields we use.

Names do not cross the wire, apart from those of services and methods. The numbers are those of
csi.proto and pluginregistration/v1/api.proto. They are described here rather than compiled, since
generated code is tied to a version of protobuf.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Of VolumeCapability.AccessMode: SINGLE_NODE_READER_ONLY and MULTI_NODE_READER_ONLY.
READER_ONLY_MODES = (2, 3)

# A map is the same on the wire as a list of `Entry`, and an enum the same as an int32.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Empty": {},
    "Entry": {"key": (1, "string"), "value": (2, "string")},
    "PluginInfo": {
        "type": (1, "string"),
        "name": (2, "string"),
        "supported_versions": (4, "repeated string"),
    },
    "RegistrationStatus": {"plugin_registered": (1, "bool"), "error": (2, "string")},
    "GetPluginInfoResponse": {"name": (1, "string"), "vendor_version": (2, "string")},
    "NodeGetInfoResponse": {"node_id": (1, "string")},
    "MountVolume": {"mount_flags": (2, "repeated string")},
    "AccessMode": {"mode": (1, "int32")},
    "VolumeCapability": {
        "block": (1, "Empty"),
        "mount": (2, "MountVolume"),
        "access_mode": (3, "AccessMode"),
    },
    "NodePublishVolumeRequest": {
        "target_path": (4, "string"),
        "volume_capability": (5, "VolumeCapability"),
        "readonly": (6, "bool"),
        "secrets": (7, "repeated Entry"),
        "volume_context": (8, "repeated Entry"),
    },
    "NodeUnpublishVolumeRequest": {"target_path": (2, "string")},
}

# Each service's methods, with their requests and responses.
SERVICES = {
    "pluginregistration.Registration": {
        "GetInfo": ("Empty", "PluginInfo"),
        "NotifyRegistrationStatus": ("RegistrationStatus", "Empty"),
    },
    "csi.v1.Identity": {
        "GetPluginInfo": ("Empty", "GetPluginInfoResponse"),
        "GetPluginCapabilities": ("Empty", "Empty"),
        "Probe": ("Empty", "Empty"),
    },
    "csi.v1.Node": {
        "NodeGetInfo": ("Empty", "NodeGetInfoResponse"),
        "NodeGetCapabilities": ("Empty", "Empty"),
        "NodePublishVolume": ("NodePublishVolumeRequest", "Empty"),
        "NodeUnpublishVolume": ("NodeUnpublishVolumeRequest", "Empty"),
    },
}


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="crail_csi.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            label, _, kind = declared.rpartition(" ")
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if label else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    described = map(pool.FindMessageTypeByName, _MESSAGES)
    return {each.name: message_factory.GetMessageClass(each) for each in described}


MESSAGES = _classes()
