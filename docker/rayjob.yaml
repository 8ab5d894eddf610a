# For KubeRay 1.6 or later. Set `image`, and set `claimName` to a ReadWriteMany volume's claim.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rlvlm
spec:
  entrypoint: python3 -m rlvlm train recipe=geometry3k_qwen3_vl_8b trainer.output_dir=/shared/runs/geometry3k
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # Each retry is a new cluster, in which the run resumes.
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP  # The dashboard stays inside Kubernetes.
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: rlvlm
              env:
                - {name: HF_HOME, value: /shared/huggingface}
              resources:  # The driver, the data workers and the rewards run here.
                limits: {cpu: "16", memory: 128Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: rlvlm-shared}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: rlvlm
                env:
                  - {name: HF_HOME, value: /shared/huggingface}
                resources:
                  limits: {cpu: "64", memory: 768Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: shared, mountPath: /shared}
            volumes:
              - name: shared
                persistentVolumeClaim: {claimName: rlvlm-shared}
