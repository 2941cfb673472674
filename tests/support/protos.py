"""Messages and stubs made at run time from the build's descriptor set, so that tests need no generated Python."""

import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Protos:
    """Messages and enum values are attributes, as in a generated module: `pb.GenerateRequest`, `pb.DTYPE_F32`."""

    def __init__(self, descriptor_set: bytes) -> None:
        self.pool = descriptor_pool.DescriptorPool()
        self._names: dict[str, Any] = {}
        for file in descriptor_pb2.FileDescriptorSet.FromString(descriptor_set).file:
            self._add(self.pool.AddSerializedFile(file.SerializeToString()))

    def _add(self, file: Any) -> None:
        for name, message in file.message_types_by_name.items():
            self._names.setdefault(name, message_factory.GetMessageClass(message))
        for enum in file.enum_types_by_name.values():
            self._names.update({value.name: value.number for value in enum.values})

    def __getattr__(self, name: str) -> Any:
        if name not in self._names:
            raise AttributeError(f"the protos define no {name}")
        return self._names[name]

    def stub(self, channel: grpc.Channel, service: str) -> SimpleNamespace:
        """`service` is a full name, such as paged.v1.Inference."""
        calls = {}
        for method in self.pool.FindServiceByName(service).methods:
            described = descriptor_pb2.MethodDescriptorProto()
            method.CopyToProto(described)
            kind = "_".join(
                "stream" if on else "unary" for on in (described.client_streaming, described.server_streaming)
            )
            calls[method.name] = getattr(channel, kind)(
                f"/{service}/{method.name}",
                request_serializer=lambda message: message.SerializeToString(),
                response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
            )
        return SimpleNamespace(**calls)


@functools.cache
def load_protos(build_dir: Path) -> Protos:
    return Protos((build_dir / "generated/descriptors.bin").read_bytes())
