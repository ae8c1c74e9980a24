x-common: &common
  image: vllm/vllm-openai:v0.35.0
  volumes:
    - ../../../examples/models:/models:ro
services:
  chat:
    <<: *common
    environment:
      - VLLM_PP_LAYER_PARTITION=20,16
      - HF_TOKEN=hf_fixturesecret
    command: >
      --model /models/qwen3-8b --max-model-len ${CHAT_LENGTH:-8192} --pipeline-parallel-size 2
      --max-num-seqs 64 --gpu-memory-utilization 0.8 --no-enable-prefix-caching
      -cc '{"cudagraph_mode": "PIECEWISE"}'
  large:
    <<: *common
    command: ["/models/qwen3-32b", "--max-model-len", 4096]
  proxy:
    image: nginx
    command: nginx -g 'daemon off;'
