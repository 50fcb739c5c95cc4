# Moray on KubeRay: two replicas of two GPUs each. docs/deployment.md has the steps.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: moray
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0", include-dashboard: "false", object-store-memory: "83886080"}
    headService:
      spec:
        clusterIP: None
        publishNotReadyAddresses: true # The head is ready only after workers have joined it.
    template:
      metadata:
        labels: {app: moray-head}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000", prometheus.io/path: /metrics}
      spec:
        enableServiceLinks: false # Kubernetes' MORAY_* variables would be read as settings.
        terminationGracePeriodSeconds: 45
        securityContext: {runAsNonRoot: true, fsGroup: 10001}
        containers:
          - name: head
            image: moray:cuda # Replace it with the image's name in your registry, here and below.
            command: [bash, -c]
            # KubeRay raises the limit on open files only in commands that it writes itself.
            args:
              - >-
                ulimit -n 65536; bash -c "$KUBERAY_GEN_RAY_START_CMD" &
                exec moray serve --ray-address "$POD_IP:6379"
            env:
              - {name: MORAY_MODEL, value: openai/gpt-oss-20b}
              - {name: MORAY_TENSOR_PARALLEL_SIZE, value: "2"}
              - {name: MORAY_DATA_PARALLEL_SIZE, value: "2"}
              - {name: MORAY_DEVICE, value: cuda}
              - {name: MORAY_HOST, value: 0.0.0.0}
              - {name: MORAY_API_KEY, valueFrom: {secretKeyRef: {name: moray, key: api-key}}}
              - {name: MORAY_ADMIN_KEY, valueFrom: {secretKeyRef: {name: moray, key: admin-key}}}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: moray, key: ray-token}}}
              - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: moray, key: hf-token, optional: true}}}
              - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 50051}
            startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 5, failureThreshold: 120}
            livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 10, failureThreshold: 6}
            readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10, periodSeconds: 5}
            resources:
              limits: {cpu: "4", memory: 8Gi}
            volumeMounts:
              - {name: cache, mountPath: /srv/moray/models, subPath: models}
        volumes:
          - {name: cache, persistentVolumeClaim: {claimName: moray-cache}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {object-store-memory: "83886080"}
      template:
        metadata:
          labels: {app: moray-worker}
        spec:
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true, fsGroup: 10001}
          containers:
            - name: worker
              image: moray:cuda
              command: [bash, -c]
              args: ['ulimit -n 65536; exec bash -c "$KUBERAY_GEN_RAY_START_CMD"']
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: moray, key: ray-token}}}
                - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: moray, key: hf-token, optional: true}}}
              # KubeRay's own probes need Ray's dashboard, which the image lacks.
              livenessProbe: {exec: {command: [pgrep, -x, raylet]}, initialDelaySeconds: 120}
              readinessProbe: {exec: {command: [pgrep, -x, raylet]}}
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 2}
              volumeMounts:
                - {name: cache, mountPath: /srv/moray/models, subPath: models}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - {name: cache, persistentVolumeClaim: {claimName: moray-cache}}
            - {name: shared-memory, emptyDir: {medium: Memory}}
---
# Downloaded models outlast the pods, which all share them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: moray-cache
spec:
  accessModes: [ReadWriteMany] # Add a storageClassName if your default class cannot do this.
  resources:
    requests: {storage: 200Gi}
---
# Draining nodes leaves a worker, and so a replica. Kubernetes takes no maxUnavailable for KubeRay's pods.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moray-workers
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: moray-worker}
---
apiVersion: v1
kind: Service
metadata:
  name: moray-api
spec:
  selector: {app: moray-head}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
