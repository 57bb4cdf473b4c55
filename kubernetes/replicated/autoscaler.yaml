apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: amdinfer
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: amdinfer}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # This is defined in prometheus-adapter-values.yaml.
    - type: Pods
      pods:
        metric: {name: amdinfer_busy_instances}
        # For models with one instance. With four, use 2800m.
        target: {type: AverageValue, averageValue: 700m}
