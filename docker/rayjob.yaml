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
      # The image would show the head every GPU of its machine, which belong to other pods.
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: rlvlm
              env:
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}
              resources:  # The driver, the data workers and the rewards run here.
                limits: {cpu: "16", memory: 128Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm
              emptyDir: {medium: Memory}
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
                securityContext:
                  capabilities: {add: [IPC_LOCK]}  # RDMA pins memory.
                resources:
                  # For InfiniBand or RoCE, add your device plugin's resource, such as rdma/ib: "1".
                  limits: {cpu: "64", memory: 768Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: shared, mountPath: /shared}
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - name: shm  # For NCCL and Ray's object store. A pod's own has 64 MB.
                emptyDir: {medium: Memory}
              - name: shared
                persistentVolumeClaim: {claimName: rlvlm-shared}
