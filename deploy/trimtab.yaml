# Generated from the Helm chart's defaults by `make generate`. Set the image, then:
#   kubectl apply --filename deploy/helm/trimtab/crds --filename deploy/trimtab.yaml
# The CRDs stand apart so that `kubectl delete` on this file cannot take your VPA objects with it.
apiVersion: v1
kind: Namespace
metadata:
  name: trimtab
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Source: trimtab/templates/network.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trimtab
  namespace: "trimtab"
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: trimtab
      app.kubernetes.io/instance: "trimtab"
      app.kubernetes.io/component: embedded
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
    - ports: [{port: 8443}]
---
# Source: trimtab/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: trimtab
  namespace: "trimtab"
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
automountServiceAccountToken: false
---
# Source: trimtab/templates/webhook.yaml
apiVersion: v1
kind: Secret
metadata:
  name: trimtab-webhook
  namespace: "trimtab"
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
---
# Source: trimtab/templates/storage.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: trimtab
  namespace: "trimtab"
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: "2Gi"}
---
# Source: trimtab/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: trimtab
    app.kubernetes.io/name: trimtab
  name: trimtab
rules:
  - apiGroups: [""]
    resources:
      [limitranges, namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods, replicationcontrollers,
       resourcequotas, services]
    verbs: [list, watch]
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  - apiGroups: [autoscaling.k8s.io]
    resources: [verticalpodautoscalers, verticalpodautoscalercheckpoints]
    verbs: [list, watch]
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
  - {apiGroups: [autoscaling.k8s.io], resources: [verticalpodautoscalers/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [trimtab]
    verbs: [get, update]
---
# Source: trimtab/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: trimtab
    app.kubernetes.io/name: trimtab
  name: trimtab
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab}
subjects:
  - {kind: ServiceAccount, name: trimtab, namespace: "trimtab"}
---
# Source: trimtab/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: trimtab
    app.kubernetes.io/name: trimtab
  name: trimtab
  namespace: trimtab
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [trimtab-evictor, trimtab-reporter], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [trimtab-webhook], verbs: [get, update]}
---
# Source: trimtab/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: trimtab
    app.kubernetes.io/name: trimtab
  name: trimtab
  namespace: trimtab
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trimtab}
subjects:
  - {kind: ServiceAccount, name: trimtab, namespace: "trimtab"}
---
# Source: trimtab/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: trimtab-webhook
  namespace: "trimtab"
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
spec:
  selector:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
    app.kubernetes.io/component: embedded
  ports:
    - {name: webhook, port: 8443, targetPort: webhook}
---
# Source: trimtab/templates/workloads.yaml
apiVersion: v1
kind: Service
metadata:
  name: trimtab-console
  namespace: "trimtab"
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
spec:
  selector:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
    app.kubernetes.io/component: embedded
  ports:
    - {name: http, port: 8080, targetPort: http}
---
# Source: trimtab/templates/workloads.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trimtab
  namespace: "trimtab"
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: trimtab
      app.kubernetes.io/instance: "trimtab"
      app.kubernetes.io/component: embedded
  template:
    metadata:
      labels:
        app.kubernetes.io/component: embedded
        app.kubernetes.io/instance: trimtab
        app.kubernetes.io/name: trimtab
    spec:
      serviceAccountName: trimtab
      automountServiceAccountToken: true
      terminationGracePeriodSeconds: 150
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trimtab
          image: "trimtab:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 3084Mi
            requests:
              cpu: 100m
              memory: 372Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - run
            - watcher
            - recommender
            - updater
            - topology
            - evictor
            - admission
            - reporter
            - console
            - --listen=0.0.0.0:8080
            - --own-namespace=trimtab
            - "--store=/var/lib/trimtab"
            - --webhook-service=trimtab-webhook
            - --webhook-target-port=8443
            - --webhook-configuration=trimtab
            - --drain-timeout=120s
            - --webhook-secret=trimtab-webhook
          ports:
            - {name: http, containerPort: 8080}
            - {name: webhook, containerPort: 8443}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - name: state
              mountPath: /var/lib/trimtab
              readOnly: false
            - name: tmp
              mountPath: /tmp
              readOnly: false
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: trimtab
        - name: tmp
          emptyDir:
            sizeLimit: 64Mi
---
# Source: trimtab/templates/webhook.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: trimtab
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
webhooks:
  - name: pods.trimtab.io
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: ["kube-system","trimtab"]
    clientConfig:
      service: {name: trimtab-webhook, namespace: "trimtab", port: 8443, path: /admit}
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    reinvocationPolicy: IfNeeded
  - name: autoscalers.trimtab.io
    rules:
      - apiGroups: [autoscaling.k8s.io]
        apiVersions: [v1, v1beta2, v1beta1]
        operations: [CREATE, UPDATE]
        resources: [verticalpodautoscalers]
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: ["kube-system","trimtab"]
    clientConfig:
      service: {name: trimtab-webhook, namespace: "trimtab", port: 8443, path: /admit}
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    reinvocationPolicy: IfNeeded
---
# Source: trimtab/templates/rbac.yaml
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: trimtab-evictor
  namespace: "trimtab"
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
---
# Source: trimtab/templates/rbac.yaml
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: trimtab-reporter
  namespace: "trimtab"
  labels:
    app.kubernetes.io/name: trimtab
    app.kubernetes.io/instance: "trimtab"
