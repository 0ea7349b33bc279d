# Trains examples/digits.py on three pods:
#
#     kubectl create secret generic digits --from-literal=token="$(openssl rand -hex 32)"
#     kubectl apply -f examples/tfjob.yaml
#
# Needs Kubeflow's training operator v1, which writes each pod's TF_CONFIG. Trainer v2 has no TFJob.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: digits
spec:
  runPolicy:
    # This counts the restarts of all pods, and each failure restarts all three: 30 is ten failures.
    backoffLimit: 30
  tfReplicaSpecs:
    Chief:
      replicas: 1
      # When one worker fails they all exit, so they all start again.
      restartPolicy: OnFailure
      template: &pod
        metadata:
          labels:
            app: digits
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          # After a SIGTERM, the time in which to end the step and write a backup.
          terminationGracePeriodSeconds: 120
          volumes:
            - name: backup
              persistentVolumeClaim:
                claimName: digits-backup # Yours, with the access mode ReadWriteMany.
          containers:
            - name: tensorflow # The operator looks for this name.
              # Your image: this repository in its working directory, installed with
              # `pip install ".[mpich,examples]"`.
              image: your-registry/digits:latest
              command: [python, examples/digits.py, --backup, /backup/digits]
              env:
                - name: TFDIST_TOKEN # Only who knows it can join the job.
                  valueFrom:
                    secretKeyRef: {name: digits, key: token}
              volumeMounts:
                - {name: backup, mountPath: /backup}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
---
# MPI, NCCL and TensorFlow's server check no token while they start, so admit only the job's pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: digits
spec:
  podSelector:
    matchLabels:
      app: digits
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: digits
