# An API with seawall as a native sidecar, for Kubernetes 1.30 or later. Put in your two images, then:
#
#   kubectl create secret generic seawall --from-literal=admin-token="$(openssl rand -hex 16)" \
#     --from-literal=redis-url=redis://redis:6379
#   kubectl apply -f shop-api.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop-api-seawall
data:
  seawall.toml: |
    listen = ":8080"

    [upstream]
    url = "http://127.0.0.1:3000"

    [admin]
    listen = ":9901"
    token = "${ADMIN_TOKEN}"

    # Without Redis, a write through one pod leaves the others with the old value until it expires.
    [redis]
    url = "${REDIS_URL}"
    namespace = "shop-api"

    [[route]]
    path = "/shops/{id}"
    ttl = "5m"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop-api
spec:
  replicas: 2
  selector:
    matchLabels: { app: shop-api }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: shop-api }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9901"
    spec:
      # The app's sleep, its own shutdown, and seawall's drain.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: seawall
          image: registry.example.com/seawall:0.1.0
          restartPolicy: Always # a sidecar: started before the app, and stopped after it
          env:
            - name: ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: seawall, key: admin-token }
            - name: REDIS_URL
              valueFrom:
                secretKeyRef: { name: seawall, key: redis-url }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9901 }
          # The app does not start until this passes, so it must not wait for gates or warm entries.
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 3
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          lifecycle:
            # Leaving the Service stops only new connections. This moves the open ones while the app is still up.
            preStop:
              exec:
                command: [/seawall, drain]
          # The cache takes half of the memory limit, up to 128 MiB, and there is a worker for each CPU of the limit.
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { cpu: "1", memory: 256Mi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          # No subPath: such a mount is never updated.
          volumeMounts:
            - { name: seawall, mountPath: /etc/seawall, readOnly: true }
      containers:
        - name: app
          image: registry.example.com/shop-api:1.0.0
          ports:
            - { name: app, containerPort: 3000 }
          readinessProbe:
            tcpSocket: { port: app }
            periodSeconds: 2
          lifecycle:
            # The app is stopped first, so it must outlast the requests that are still routed to this pod.
            preStop:
              sleep: { seconds: 15 }
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
      volumes:
        - name: seawall
          configMap: { name: shop-api-seawall }
---
apiVersion: v1
kind: Service
metadata:
  name: shop-api
spec:
  selector: { app: shop-api }
  ports:
    - { name: http, port: 80, targetPort: 8080 }
