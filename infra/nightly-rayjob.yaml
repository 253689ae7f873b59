# One night's run, on a cluster that lasts as long as the run. Set the image, the three s3:// paths and the sizes.
# Keep cluster.node_groups equal to workerGroupSpecs: Ray does not tell a job which nodes its autoscaler can start.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fishray-nightly
spec:
  entrypoint: >-
    fishray run s3://survey/videos --out s3://survey/results --model s3://survey/models/fish.safetensors
    --config /opt/fishray/jobs/nightly.yaml --deadline 9h --only-new-failures
    --set 'cluster.node_groups=[{"max_count": 8, "cpus": 8, "gpus": 1}, {"max_count": 4, "cpus": 8}]'
  shutdownAfterJobFinishes: true  # or the GPU nodes stay up
  activeDeadlineSeconds: 39600  # two hours after --deadline, for tracking and counting
  backoffLimit: 0  # a newly broken video makes the exit status 3, and a retry would not mend it
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head only plans and records, and takes no actors
      template:
        spec:
          terminationGracePeriodSeconds: 600  # after SIGTERM, the driver counts the finished videos
          containers:
            - name: ray-head
              image: fishray:0.2.0
              envFrom:
                - secretRef:
                    name: fishray-s3
              resources:
                limits: {cpu: "2", memory: 12Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: fishray:0.2.0
                envFrom:
                  - secretRef:
                      name: fishray-s3
                resources:
                  limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: 1}
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: fishray:0.2.0
                envFrom:
                  - secretRef:
                      name: fishray-s3
                resources:
                  limits: {cpu: "8", memory: 16Gi}
