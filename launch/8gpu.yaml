# accelerate launch --config_file launch/8gpu.yaml -m longctx run ...
# FSDP2 shards the weights, gradients and optimizer state. For DDP: accelerate launch --multi_gpu -m longctx run ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: true
  fsdp_activation_checkpointing: false # runtime.checkpointing does this
