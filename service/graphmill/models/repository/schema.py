"""Triton's ModelConfig message, so that protobuf's own parsers can read a `config.pbtxt`.

Fields that mean nothing here are declared too. Otherwise a misspelled field could not be told from an ignored one.
"""

import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_ENUMS = {
    "DataType": "TYPE_INVALID TYPE_BOOL TYPE_UINT8 TYPE_UINT16 TYPE_UINT32 TYPE_UINT64 TYPE_INT8 TYPE_INT16 TYPE_INT32 "
    "TYPE_INT64 TYPE_FP16 TYPE_FP32 TYPE_FP64 TYPE_STRING TYPE_BF16",
    "Format": "FORMAT_NONE FORMAT_NHWC FORMAT_NCHW",
    "InstanceKind": "KIND_AUTO KIND_GPU KIND_CPU KIND_MODEL",
    "DeviceKind": "KIND_NVDLA",
    "BatchInputKind": "BATCH_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO "
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE BATCH_ITEM_SHAPE BATCH_ITEM_SHAPE_FLATTEN",
    "BatchOutputKind": "BATCH_SCATTER_WITH_INPUT_SHAPE",
    "Priority": "PRIORITY_DEFAULT PRIORITY_MAX PRIORITY_MIN",
    "TimeoutAction": "REJECT DELAY",
    "ControlKind": "CONTROL_SEQUENCE_START CONTROL_SEQUENCE_READY CONTROL_SEQUENCE_END CONTROL_SEQUENCE_CORRID",
}

# A field is `name:TYPE`, a list `name:[TYPE]`, and a map `name:{KEY,VALUE}`. Text and JSON need no field numbers.
_MESSAGES = {
    "ModelConfig": """name:string platform:string backend:string runtime:string version_policy:VersionPolicy
        max_batch_size:int32 input:[Input] output:[Output] batch_input:[BatchInput] batch_output:[BatchOutput]
        optimization:Optimization dynamic_batching:DynamicBatching sequence_batching:SequenceBatching
        ensemble_scheduling:Ensemble instance_group:[InstanceGroup] default_model_filename:string
        cc_model_filenames:{string,string} metric_tags:{string,string} parameters:{string,Parameter}
        model_warmup:[Warmup] model_operations:Operations model_transaction_policy:TransactionPolicy
        model_repository_agents:Agents response_cache:Switch model_metrics:Metrics""",
    "Input": """name:string data_type:DataType format:Format dims:[int64] reshape:Reshape is_shape_tensor:bool
        allow_ragged_batch:bool optional:bool is_non_linear_format_io:bool""",
    "Output": """name:string data_type:DataType dims:[int64] reshape:Reshape label_filename:string
        is_shape_tensor:bool is_non_linear_format_io:bool""",
    "Reshape": "shape:[int64]",
    "VersionPolicy": "latest:Latest all:All specific:Specific",
    "Latest": "num_versions:uint32",
    "All": "",
    "Specific": "versions:[int64]",
    "Ensemble": "step:[Step] max_inflight_requests:uint32",
    "Step": """model_name:string model_version:int64 input_map:{string,string} output_map:{string,string}
        model_namespace:string""",
    # The rest says how Triton should run a model.
    "BatchInput": "kind:BatchInputKind target_name:[string] data_type:DataType source_input:[string]",
    "BatchOutput": "target_name:[string] kind:BatchOutputKind source_input:[string]",
    "Optimization": """graph:GraphLevel priority:Priority cuda:Cuda execution_accelerators:Accelerators
        input_pinned_memory:Switch output_pinned_memory:Switch gather_kernel_buffer_threshold:uint32
        eager_batching:bool""",
    "GraphLevel": "level:int32",
    "Cuda": "graphs:bool busy_wait_events:bool graph_spec:[GraphSpec] output_copy_stream:bool",
    "GraphSpec": "batch_size:int32 input:{string,Shape} graph_lower_bound:LowerBound",
    "LowerBound": "batch_size:int32 input:{string,Shape}",
    "Shape": "dim:[int64]",
    "Accelerators": "gpu_execution_accelerator:[Plugin] cpu_execution_accelerator:[Plugin]",
    "Plugin": "name:string parameters:{string,string}",
    "Switch": "enable:bool",
    "DynamicBatching": """preferred_batch_size:[int32] max_queue_delay_microseconds:uint64 preserve_ordering:bool
        priority_levels:uint64 default_priority_level:uint64 default_queue_policy:QueuePolicy
        priority_queue_policy:{uint64,QueuePolicy}""",
    "QueuePolicy": """timeout_action:TimeoutAction default_timeout_microseconds:uint64 allow_timeout_override:bool
        max_queue_size:uint32""",
    "SequenceBatching": """direct:Direct oldest:Oldest max_sequence_idle_microseconds:uint64
        control_input:[ControlInput] state:[State] iterative_sequence:bool""",
    "Direct": "max_queue_delay_microseconds:uint64 minimum_slot_utilization:float",
    "Oldest": """max_candidate_sequences:int32 preferred_batch_size:[int32] max_queue_delay_microseconds:uint64
        preserve_ordering:bool""",
    "ControlInput": "name:string control:[Control]",
    "Control": """kind:ControlKind int32_false_true:[int32] fp32_false_true:[float] bool_false_true:[bool]
        data_type:DataType""",
    "State": """input_name:string output_name:string data_type:DataType dims:[int64] initial_state:[InitialState]
        use_same_buffer_for_input_output:bool use_growable_memory:bool""",
    "InitialState": "data_type:DataType dims:[int64] zero_data:bool data_file:string name:string",
    "InstanceGroup": """name:string kind:InstanceKind count:int32 rate_limiter:RateLimiter gpus:[int32]
        secondary_devices:[SecondaryDevice] profile:[string] passive:bool host_policy:string""",
    "RateLimiter": "resources:[Resource] priority:uint32",
    "Resource": "name:string global:bool count:uint32",
    "SecondaryDevice": "kind:DeviceKind device_id:int64",
    "Parameter": "string_value:string",
    "Warmup": "name:string batch_size:uint32 inputs:{string,WarmupInput} count:uint32",
    "WarmupInput": "data_type:DataType dims:[int64] zero_data:bool random_data:bool input_data_file:string",
    "Operations": "op_library_filename:[string]",
    "TransactionPolicy": "decoupled:bool",
    "Agents": "agents:[Plugin]",
    "Metrics": "metric_control:[MetricControl]",
    "MetricControl": "metric_identifier:MetricIdentifier histogram_options:HistogramOptions",
    "MetricIdentifier": "family:string",
    "HistogramOptions": "buckets:[double]",
}

# Of each message, the fields that exclude each other.
_ALTERNATIVES = {
    "ModelConfig": ("dynamic_batching", "sequence_batching", "ensemble_scheduling"),
    "VersionPolicy": ("latest", "all", "specific"),
    "SequenceBatching": ("direct", "oldest"),
    "MetricControl": ("histogram_options",),
    "InitialState": ("zero_data", "data_file"),
    "WarmupInput": ("zero_data", "random_data", "input_data_file"),
}
_Field = descriptor_pb2.FieldDescriptorProto


@cache
def model_config_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="model_config.proto", syntax="proto3")
    for name, values in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name in _ALTERNATIVES:
            message.oneof_decl.add(name="choice")
        for field in fields.split():
            _add_field(message, *field.split(":"))
    # In a pool of its own, since Triton's client may have put the same names in the default one.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ModelConfig"))


def _add_field(message: Any, name: str, kind: str) -> None:
    label = _Field.LABEL_REPEATED if kind[0] in "[{" else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=len(message.field) + 1, label=label)
    if name in _ALTERNATIVES.get(message.name, ()):
        field.oneof_index = 0
    if pair := re.fullmatch(r"{(\w+),(\w+)}", kind):
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, "key", pair[1])
        _add_field(entry, "value", pair[2])
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{message.name}.{entry.name}"
    elif (kind := kind.strip("[]")) in _MESSAGES or kind in _ENUMS:
        field.type, field.type_name = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE, f".{kind}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
