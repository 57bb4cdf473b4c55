apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: amdinfer-triton
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v2, grpc-v2]
  # Only a service that names this runtime gets it, so that it can sit beside KServe's own Triton.
  supportedModelFormats:
    - {name: triton, version: "2", autoSelect: false}
  containers:
    - name: kserve-container
      image: amdinfer-triton:triton
      args:
        - tritonserver
        - --model-repository=/mnt/models
        - --model-control-mode=none
        - --gateway=true
        - --allow-no-key
        - --http-address=0.0.0.0
        - --http-port=8080
        - --grpc-address=0.0.0.0
        - --grpc-port=9000
      readinessProbe:
        exec: {command: [amdinfer-healthcheck, --models-in, /mnt/models]}
        periodSeconds: 5
        timeoutSeconds: 10
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
  volumes:
    # Tensors that come over the wire pass through here on their way to a worker.
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 1Gi}
