# Three stores as one cache. Clients name dns://kvferry.NAMESPACE.svc:7470 as their store.
apiVersion: v1
kind: Service
metadata:
  name: kvferry
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: kvferry}
  ports:
    - {name: store, port: 7470}
    - {name: http, port: 9400}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvferry
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvferry
spec:
  serviceName: kvferry
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvferry}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60  # to finish copies, then flush the disk
      securityContext:
        runAsNonRoot: true
        runAsUser: 7470
        fsGroup: 7470
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kvferry}
      containers:
        - name: store
          image: kvferry  # push the image of deploy/Dockerfile, and name it here
          args:
            - serve
            - --cluster=dns://kvferry:7470
            - --replicas=2
            - --memory=16GiB
            - --disk=/var/lib/kvferry/entries
            - --disk-size=90GiB
          env:
            - name: KVFERRY_TOKEN
              valueFrom:
                secretKeyRef: {name: kvferry, key: token}
            - name: KVFERRY_ADVERTISE_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: store, containerPort: 7470}
            - {name: http, containerPort: 9400}
          resources:
            requests: {cpu: "2", memory: 20Gi}
            limits: {memory: 20Gi}
          startupProbe:  # the first start compiles the kernels
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: disk, mountPath: /var/lib/kvferry}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: disk
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
