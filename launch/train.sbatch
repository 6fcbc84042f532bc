#!/usr/bin/env bash
# Trains with Shardvec under Slurm. Edit the settings, then: sbatch train.sbatch
#SBATCH --job-name=shardvec
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

work_dir=$SLURM_SUBMIT_DIR
run_dir=runs/ctr
arguments=(dcnv2 data.train=train.parquet data.valid=valid.parquet data.label=click train.device=cuda)
task=train  # or prepare
ranks_per_node=8
save_seconds=300  # as in --signal
python=(python)  # or in a container: (apptainer exec --nv shardvec.sif python)
# For Pyxis: (--container-image=./shardvec.sqsh "--container-mounts=$PWD" "--container-workdir=$PWD")
srun_options=()

# ---- The rest needs no editing. ----
set -euo pipefail
cd "$work_dir"

# Compiled kernels are cached on each node's local disk, under a name that others cannot predict.
cache=$(mktemp -u -t shardvec.XXXXXXXXXXXX)
export NUMBA_CACHE_DIR=$cache/numba TRITON_CACHE_DIR=$cache/triton
export TORCHINDUCTOR_CACHE_DIR=$cache/inductor SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

job=(-m shardvec "$task" "${arguments[@]}" "run_dir=$run_dir")
if ((SLURM_JOB_NUM_NODES == 1)); then
    command=("${python[@]}" "${job[@]}" --nproc "$ranks_per_node")
else
    # Each node is given its rank. With dynamic rendezvous, the first node may fail to recognize
    # the master address as local.
    first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    address=$(scontrol show node "$first_node" | grep -oP 'NodeAddr=\K\S+')
    command=(
        bash -c 'exec "${@/#--node-rank=/--node-rank=$SLURM_NODEID}"' -
        "${python[@]}" -m torch.distributed.run --nnodes "$SLURM_JOB_NUM_NODES" --node-rank=
        --nproc-per-node "$ranks_per_node" --master-addr "$address"
        --master-port $((20000 + SLURM_JOB_ID % 10000)) "${job[@]}"
    )
fi

# Slurm signals this shell before the time limit. A signal would kill torchrun, so the ranks are
# stopped through a STOP file. It is written repeatedly, because a starting job removes it.
deadline=
trap 'deadline=$((SECONDS + save_seconds * 9 / 10))' USR1
srun --kill-on-bad-exit=1 "${srun_options[@]}" "${command[@]}" &
while kill -0 $! 2>/dev/null; do
    if [[ $deadline ]]; then
        touch "$run_dir/STOP" || true
        # Data preparation and loading ignore the STOP file, but lose little work when killed.
        if ((SECONDS >= deadline && ${SLURM_RESTART_COUNT:-0} < 100)); then
            scontrol requeue "$SLURM_JOB_ID"
            exit 75
        fi
    fi
    sleep 1
done
status=0
wait $! || status=$?
srun rm -rf "$cache" || true

# 75 is the status of a run that stopped on request; under torchrun it is 0.
if ((status != 0 && status != 75)); then exit "$status"; fi
if [[ $task == train && ! -e $run_dir/summary.json ]]; then
    if [[ $deadline ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
    exit 75
fi
