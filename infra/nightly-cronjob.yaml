# Starts nightly-rayjob.yaml, which it reads from the ConfigMap fishray-nightly, waits for it, and fails if it failed.
# The waiting is what lets `concurrencyPolicy: Forbid` keep two nights apart.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: fishray-nightly
spec:
  schedule: "0 20 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          serviceAccountName: fishray-nightly
          restartPolicy: Never
          volumes:
            - name: manifest
              configMap:
                name: fishray-nightly
          initContainers:
            - name: remove-last-night
              image: &kubectl registry.k8s.io/kubectl:v1.33.0
              args: [delete, rayjob/fishray-nightly, --ignore-not-found, --cascade=foreground]
            - name: start
              image: *kubectl
              args: [create, --filename=/manifest/nightly-rayjob.yaml]
              volumeMounts:
                - {name: manifest, mountPath: /manifest}
            - name: wait
              image: *kubectl
              args: [wait, rayjob/fishray-nightly, "--for=jsonpath={.status.endTime}", --timeout=12h]
          containers:
            - name: check  # KubeRay sets endTime after a failure too
              image: *kubectl
              args: [wait, rayjob/fishray-nightly, "--for=jsonpath={.status.jobStatus}=SUCCEEDED", --timeout=10s]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fishray-nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fishray-nightly
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, delete, get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fishray-nightly
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fishray-nightly}
subjects:
  - {kind: ServiceAccount, name: fishray-nightly}
