#!/bin/sh
# Sharded training on two nodes that share only the remote. On each: torchrun.sh NODE_RANK FIRST_HOST REMOTE

exec torchrun --nnodes 2 --nproc-per-node 1 --node-rank "$1" --master-addr "$2" \
    --max-restarts 3 --shutdown-timeout 300 \
    "$(dirname "$0")/elastic_fsdp.py" ckpt "$3"
