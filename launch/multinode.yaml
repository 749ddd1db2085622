# On each node, with the run folder on storage that all of them share:
#   accelerate launch --config_file launch/multinode.yaml --machine_rank R --main_process_ip HOST -m longctx run ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: true
  fsdp_activation_checkpointing: false # runtime.checkpointing does this
