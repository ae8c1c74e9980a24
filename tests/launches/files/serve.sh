#!/usr/bin/env bash
set -euo pipefail

MODEL=${MODEL:-../../../examples/models/qwen3-8b}
LENGTH=8192  # It's the longest that clients send.
export VLLM_PP_LAYER_PARTITION="20,16"
export HF_TOKEN=hf_fixturesecret
SPLIT=(--pipeline-parallel-size 2)
SPLIT+=(
    --max-num-seqs 64
)

cat > tuning.yaml <<EOF
max-model-len: $LENGTH
gpu-memory-utilization: 0.5
enable-prefix-caching: false
EOF

echo "starting: vllm serve $MODEL"
nohup vllm serve "$MODEL" --config tuning.yaml \
    "${SPLIT[@]}" --port $((8000 + ${OFFSET:-0})) --api-key "$SERVER_KEY" \
    --gpu-memory-utilization 0.8 -cc '{"cudagraph_mode": "PIECEWISE"}' > server.log 2>&1 &
wait
