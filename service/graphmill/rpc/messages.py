"""The protobuf messages of the Open Inference Protocol, of Triton's extensions, and of gRPC's health service.

Fields that graphmill neither reads nor writes are left out.
"""

from graphmill.declarations import declare

_ENUMS = {"ServingStatus": "UNKNOWN SERVING NOT_SERVING SERVICE_UNKNOWN"}

_MESSAGES = {
    "Empty": "",
    "ModelRequest": "1:name:string 2:version:string",
    "Liveness": "1:live:bool",
    "Readiness": "1:ready:bool",
    "HealthRequest": "1:service:string",
    "HealthResponse": "1:status:ServingStatus",
    # Metadata.
    "ServerMetadata": "1:name:string 2:version:string 3:extensions:[string]",
    "ModelMetadata": """1:name:string 2:versions:[string] 3:platform:string 4:inputs:[TensorMetadata]
        5:outputs:[TensorMetadata]""",
    "TensorMetadata": "1:name:string 2:datatype:string 3:shape:[int64]",
    # Inference. `rpc.inference` itself reads and writes the raw contents, which are fields 7 and 6 of the first two.
    "InferRequest": """1:model_name:string 2:model_version:string 3:id:string 4:parameters:{string,Parameter}
        5:inputs:[Tensor] 6:outputs:[RequestedOutput]""",
    "InferResponse": """1:model_name:string 2:model_version:string 3:id:string 4:parameters:{string,Parameter}
        5:outputs:[Tensor]""",
    "StreamResponse": "1:error_message:string 2:infer_response:InferResponse",
    "Tensor": "1:name:string 2:datatype:string 3:shape:[int64] 4:parameters:{string,Parameter} 5:contents:Contents",
    "RequestedOutput": "1:name:string 2:parameters:{string,Parameter}",
    "Parameter": """1:bool_param:bool 2:int64_param:int64 3:string_param:string 4:double_param:double
        5:uint64_param:uint64""",
    "Contents": """1:bool_contents:[bool] 2:int_contents:[int32] 3:int64_contents:[int64] 4:uint_contents:[uint32]
        5:uint64_contents:[uint64] 6:fp32_contents:[float] 7:fp64_contents:[double] 8:bytes_contents:[bytes]""",
    # A message travels as bytes do, and `models.repository` has the one for a configuration.
    "ConfigResponse": "1:config:bytes",
    # Statistics.
    "Statistics": "1:model_stats:[ModelStatistics]",
    "ModelStatistics": """1:name:string 2:version:string 3:last_inference:uint64 4:inference_count:uint64
        5:execution_count:uint64 6:inference_stats:InferenceStatistics 7:batch_stats:[BatchStatistics]""",
    "InferenceStatistics": """1:success:Duration 2:fail:Duration 3:queue:Duration 4:compute_input:Duration
        5:compute_infer:Duration 6:compute_output:Duration 7:cache_hit:Duration 8:cache_miss:Duration""",
    "BatchStatistics": """1:batch_size:uint64 2:compute_input:Duration 3:compute_infer:Duration
        4:compute_output:Duration""",
    "Duration": "1:count:uint64 2:ns:uint64",
    # The repository.
    "IndexRequest": "2:ready:bool",
    "Index": "1:models:[IndexEntry]",
    "IndexEntry": "1:name:string 2:version:string 3:state:string 4:reason:string",
    "RepositoryRequest": "2:model_name:string 3:parameters:{string,RepositoryParameter}",
    "RepositoryParameter": "1:bool_param:bool 2:int64_param:int64 3:string_param:string 4:bytes_param:bytes",
}

_CHOICES = ("bool_param", "int64_param", "string_param", "double_param", "uint64_param", "bytes_param")

CLASSES = declare(_MESSAGES, _ENUMS, dict.fromkeys(("Parameter", "RepositoryParameter"), _CHOICES))
