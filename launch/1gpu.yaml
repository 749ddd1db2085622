# accelerate launch --config_file launch/1gpu.yaml -m longctx run ...
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: bf16
