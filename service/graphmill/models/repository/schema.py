"""Triton's ModelConfig message, so that protobuf's own parsers can read a `config.pbtxt`.

Fields that mean nothing here are declared too. Otherwise a misspelled field could not be told from an ignored one.
"""

from functools import cache
from typing import Any

from graphmill.declarations import declare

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

_MESSAGES = {
    "ModelConfig": """1:name:string 2:platform:string 3:version_policy:VersionPolicy 4:max_batch_size:int32
        5:input:[Input] 6:output:[Output] 7:instance_group:[InstanceGroup] 8:default_model_filename:string
        9:cc_model_filenames:{string,string} 10:metric_tags:{string,string} 11:dynamic_batching:DynamicBatching
        12:optimization:Optimization 13:sequence_batching:SequenceBatching 14:parameters:{string,Parameter}
        15:ensemble_scheduling:Ensemble 16:model_warmup:[Warmup] 17:backend:string 18:model_operations:Operations
        19:model_transaction_policy:TransactionPolicy 20:batch_input:[BatchInput] 21:batch_output:[BatchOutput]
        23:model_repository_agents:Agents 24:response_cache:Switch 25:runtime:string 26:model_metrics:Metrics""",
    "Input": """1:name:string 2:data_type:DataType 3:format:Format 4:dims:[int64] 5:reshape:Reshape
        6:is_shape_tensor:bool 7:allow_ragged_batch:bool 8:optional:bool 9:is_non_linear_format_io:bool""",
    "Output": """1:name:string 2:data_type:DataType 3:dims:[int64] 4:label_filename:string 5:reshape:Reshape
        6:is_shape_tensor:bool 7:is_non_linear_format_io:bool""",
    "Reshape": "1:shape:[int64]",
    "VersionPolicy": "1:latest:Latest 2:all:All 3:specific:Specific",
    "Latest": "1:num_versions:uint32",
    "All": "",
    "Specific": "1:versions:[int64]",
    "Ensemble": "1:step:[Step] 2:max_inflight_requests:uint32",
    "Step": """1:model_name:string 2:model_version:int64 3:input_map:{string,string} 4:output_map:{string,string}
        5:model_namespace:string""",
    # The rest says how Triton should run a model.
    "BatchInput": "1:kind:BatchInputKind 2:target_name:[string] 3:data_type:DataType 4:source_input:[string]",
    "BatchOutput": "1:target_name:[string] 2:kind:BatchOutputKind 3:source_input:[string]",
    "Optimization": """1:graph:GraphLevel 2:priority:Priority 3:cuda:Cuda 4:execution_accelerators:Accelerators
        5:input_pinned_memory:Switch 6:output_pinned_memory:Switch 7:gather_kernel_buffer_threshold:uint32
        8:eager_batching:bool""",
    "GraphLevel": "1:level:int32",
    "Cuda": "1:graphs:bool 2:busy_wait_events:bool 3:graph_spec:[GraphSpec] 4:output_copy_stream:bool",
    "GraphSpec": "1:batch_size:int32 2:input:{string,Shape} 3:graph_lower_bound:LowerBound",
    "LowerBound": "1:batch_size:int32 2:input:{string,Shape}",
    "Shape": "1:dim:[int64]",
    "Accelerators": "1:gpu_execution_accelerator:[Plugin] 2:cpu_execution_accelerator:[Plugin]",
    "Plugin": "1:name:string 2:parameters:{string,string}",
    "Switch": "1:enable:bool",
    "DynamicBatching": """1:preferred_batch_size:[int32] 2:max_queue_delay_microseconds:uint64 3:preserve_ordering:bool
        4:priority_levels:uint64 5:default_priority_level:uint64 6:default_queue_policy:QueuePolicy
        7:priority_queue_policy:{uint64,QueuePolicy}""",
    "QueuePolicy": """1:timeout_action:TimeoutAction 2:default_timeout_microseconds:uint64 3:allow_timeout_override:bool
        4:max_queue_size:uint32""",
    "SequenceBatching": """1:max_sequence_idle_microseconds:uint64 2:control_input:[ControlInput] 3:direct:Direct
        4:oldest:Oldest 5:state:[State] 6:iterative_sequence:bool""",
    "Direct": "1:max_queue_delay_microseconds:uint64 2:minimum_slot_utilization:float",
    "Oldest": """1:max_candidate_sequences:int32 2:preferred_batch_size:[int32] 3:max_queue_delay_microseconds:uint64
        4:preserve_ordering:bool""",
    "ControlInput": "1:name:string 2:control:[Control]",
    "Control": """1:kind:ControlKind 2:int32_false_true:[int32] 3:fp32_false_true:[float] 4:data_type:DataType
        5:bool_false_true:[bool]""",
    "State": """1:input_name:string 2:output_name:string 3:data_type:DataType 4:dims:[int64]
        5:initial_state:[InitialState] 6:use_same_buffer_for_input_output:bool 7:use_growable_memory:bool""",
    "InitialState": "1:data_type:DataType 2:dims:[int64] 3:zero_data:bool 4:data_file:string 5:name:string",
    "InstanceGroup": """1:name:string 2:count:int32 3:gpus:[int32] 4:kind:InstanceKind 5:profile:[string]
        6:rate_limiter:RateLimiter 7:passive:bool 8:secondary_devices:[SecondaryDevice] 9:host_policy:string""",
    "RateLimiter": "1:resources:[Resource] 2:priority:uint32",
    "Resource": "1:name:string 2:global:bool 3:count:uint32",
    "SecondaryDevice": "1:kind:DeviceKind 2:device_id:int64",
    "Parameter": "1:string_value:string",
    "Warmup": "1:name:string 2:batch_size:uint32 3:inputs:{string,WarmupInput} 4:count:uint32",
    "WarmupInput": "1:data_type:DataType 2:dims:[int64] 3:zero_data:bool 4:random_data:bool 5:input_data_file:string",
    "Operations": "1:op_library_filename:[string]",
    "TransactionPolicy": "1:decoupled:bool",
    "Agents": "1:agents:[Plugin]",
    "Metrics": "1:metric_control:[MetricControl]",
    "MetricControl": "1:metric_identifier:MetricIdentifier 2:histogram_options:HistogramOptions",
    "MetricIdentifier": "1:family:string",
    "HistogramOptions": "1:buckets:[double]",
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


@cache
def model_config_class() -> Any:
    return declare(_MESSAGES, _ENUMS, _ALTERNATIVES)["ModelConfig"]
