apiVersion: v1
kind: ConfigMap
metadata: {name: tuning}
data:
  length: "8192"
  tuning.yaml: |
    max-num-seqs: 64
    no-enable-prefix-caching: true
    compilation-config: {cudagraph_mode: PIECEWISE}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  template:
    spec:
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-L40S
      volumes:
        - {name: tuning, configMap: {name: tuning}}
      containers:
        - name: server
          image: vllm/vllm-openai:v0.35.0
          command: [/bin/sh, -c]
          args:
            - exec vllm serve ../../../examples/models/qwen3-8b --config /etc/vllm/tuning.yaml
              --max-model-len $(LENGTH) -pp $STAGES --gpu-memory-utilization 0.8 --api-key $KEY
          volumeMounts:
            - {name: tuning, mountPath: /etc/vllm}
          env:
            - {name: STAGES, value: "2"}
            - {name: VLLM_PP_LAYER_PARTITION, value: "20,16"}
            - name: LENGTH
              valueFrom: {configMapKeyRef: {name: tuning, key: length}}
            - name: KEY
              valueFrom: {secretKeyRef: {name: keys, key: server}}
