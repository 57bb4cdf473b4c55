apiVersion: apps/v1
kind: Deployment
metadata:
  name: amdinfer
spec:
  # No `replicas`: the autoscaler owns that number, and each `kubectl apply` would reset it.
  selector:
    matchLabels: {app.kubernetes.io/name: amdinfer}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: amdinfer}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      # The pause before the signal, the server's 30 s drain, and a margin.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: amdinfer}
      containers:
        - name: server
          image: amdinfer-triton:triton
          args:
            - tritonserver
            - --model-repository=/models
            - --gateway=true
            - --http-address=0.0.0.0
            - --grpc-address=0.0.0.0
            # A client's load or unload would reach one replica only, so all are refused.
            - --model-control-mode=none
          env:
            - name: AMDINFER_API_KEY
              valueFrom:
                secretKeyRef: {name: amdinfer, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          # /v2/health/ready stays true when a model is missing, even with --strict-readiness.
          readinessProbe:
            exec: {command: [amdinfer-healthcheck, --models-in, /models]}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 1
          # The server restarts workers and Triton itself. This replaces one that has given up on a model.
          livenessProbe:
            exec: {command: [amdinfer-healthcheck, --models-in, /models]}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Proxies go on sending for a moment after a pod is told to stop.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Publish new models in a new folder and change this, so that replicas are replaced in turn.
            - {name: models, mountPath: /models, subPath: v1, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: amdinfer-models, readOnly: true}
        - name: tmp
          emptyDir: {}
        # Tensors that come over the wire pass through here on their way to a worker.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
