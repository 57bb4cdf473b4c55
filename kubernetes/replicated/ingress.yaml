# A Service picks a replica for each connection, and clients keep theirs open. A proxy picks for each request.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: amdinfer
spec:
  ingressClassName: traefik
  tls:
    - hosts: [inference.example.com]
      secretName: amdinfer-tls
  rules:
    - host: inference.example.com
      http:
        paths:
          - path: /v2
            pathType: Prefix
            backend:
              service: {name: amdinfer, port: {name: http}}
          - path: /v1/embeddings
            pathType: Exact
            backend:
              service: {name: amdinfer, port: {name: http}}
