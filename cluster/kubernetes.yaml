# A cluster for the Dask operator, with TLS. README.md has the steps, which make the secret.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: multigpu
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      volumes: &volumes
        - {name: secret, secret: {secretName: multigpu-key, defaultMode: 0440}}
        - {name: key, emptyDir: {medium: Memory}}
        - {name: shm, emptyDir: {medium: Memory}} # NCCL needs more than the default 64 MB
      # A secret's file belongs to root, so it is copied to one that only its user can read.
      initContainers: &copy-key
        - name: key
          image: &image multigpu:0.2.0 # yours
          command: [install, -m, "600", /secret/cluster.pem, /key/cluster.pem]
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /secret, readOnly: true}
            - {name: key, mountPath: /key}
      containers:
        - name: scheduler
          image: *image
          command: [python, /opt/multigpu/cluster/node.py, scheduler, /key/cluster.pem]
          ports:
            - {name: tcp-comm, containerPort: 8786}
          readinessProbe:
            tcpSocket: {port: tcp-comm}
          resources:
            requests: {cpu: "1", memory: 4Gi}
          securityContext: *unprivileged
          volumeMounts: &mounts
            - {name: key, mountPath: /key, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: multigpu
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
  worker:
    replicas: 2 # one for each node
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: *user
      volumes: *volumes
      initContainers: *copy-key
      containers:
        - name: workers
          image: *image
          command: [python, /opt/multigpu/cluster/node.py, workers, /key/cluster.pem]
          args: ["tls://multigpu-scheduler:8786", --backend=cuda]
          resources:
            requests: {cpu: "16"}
            # Ask for all of a node's GPUs: each gets a worker, and NVLink joins only a pod's own.
            limits: {memory: 256Gi, nvidia.com/gpu: "4"}
          securityContext: *unprivileged
          volumeMounts: *mounts
---
# NCCL's ports ask for no key, so only this cluster's pods may reach the workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: multigpu-workers
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: multigpu
      dask.org/component: worker
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              dask.org/cluster-name: multigpu
