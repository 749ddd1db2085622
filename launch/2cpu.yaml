# accelerate launch --config_file launch/2cpu.yaml -m longctx run --recipe smoke
# Two processes over gloo, on a machine with no GPU. `--cpu` would start only one, unless MPI is set up.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
