from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ScaleRequest(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: int
    def __init__(self, replicas: _Optional[int] = ...) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ("model", "revision")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class ClusterStatus(_message.Message):
    __slots__ = ("model", "version", "ready", "stopping", "wanted_replicas", "open_requests", "held_requests", "replicas", "checkpoint", "reload_state", "reload_failure")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    WANTED_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    OPEN_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    HELD_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    RELOAD_STATE_FIELD_NUMBER: _ClassVar[int]
    RELOAD_FAILURE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    ready: bool
    stopping: bool
    wanted_replicas: int
    open_requests: int
    held_requests: int
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    checkpoint: str
    reload_state: str
    reload_failure: str
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ..., ready: _Optional[bool] = ..., stopping: _Optional[bool] = ..., wanted_replicas: _Optional[int] = ..., open_requests: _Optional[int] = ..., held_requests: _Optional[int] = ..., replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ..., checkpoint: _Optional[str] = ..., reload_state: _Optional[str] = ..., reload_failure: _Optional[str] = ...) -> None: ...

class ReplicaStatus(_message.Message):
    __slots__ = ("number", "state", "detail", "restarts", "ranks", "kernels", "running_requests", "waiting_requests", "used_slots", "total_slots", "used_pages", "total_pages", "prefix_hit_rate", "checkpoint", "speculation", "acceptance_length")
    class KernelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    WAITING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    USED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SLOTS_FIELD_NUMBER: _ClassVar[int]
    USED_PAGES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_PAGES_FIELD_NUMBER: _ClassVar[int]
    PREFIX_HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SPECULATION_FIELD_NUMBER: _ClassVar[int]
    ACCEPTANCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    number: int
    state: str
    detail: str
    restarts: int
    ranks: _containers.RepeatedCompositeFieldContainer[RankStatus]
    kernels: _containers.ScalarMap[str, str]
    running_requests: int
    waiting_requests: int
    used_slots: int
    total_slots: int
    used_pages: int
    total_pages: int
    prefix_hit_rate: float
    checkpoint: str
    speculation: str
    acceptance_length: float
    def __init__(self, number: _Optional[int] = ..., state: _Optional[str] = ..., detail: _Optional[str] = ..., restarts: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[RankStatus, _Mapping]]] = ..., kernels: _Optional[_Mapping[str, str]] = ..., running_requests: _Optional[int] = ..., waiting_requests: _Optional[int] = ..., used_slots: _Optional[int] = ..., total_slots: _Optional[int] = ..., used_pages: _Optional[int] = ..., total_pages: _Optional[int] = ..., prefix_hit_rate: _Optional[float] = ..., checkpoint: _Optional[str] = ..., speculation: _Optional[str] = ..., acceptance_length: _Optional[float] = ...) -> None: ...

class RankStatus(_message.Message):
    __slots__ = ("node", "pid", "gpu", "card")
    NODE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    CARD_FIELD_NUMBER: _ClassVar[int]
    node: str
    pid: int
    gpu: str
    card: str
    def __init__(self, node: _Optional[str] = ..., pid: _Optional[int] = ..., gpu: _Optional[str] = ..., card: _Optional[str] = ...) -> None: ...
