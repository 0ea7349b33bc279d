# Trains examples/digits.py on three pods: `kubectl apply -f examples/tfjob.yaml`.
# Needs Kubeflow's training operator, which writes each pod's TF_CONFIG.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: digits
spec:
  runPolicy:
    backoffLimit: 6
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
          containers:
            - name: tensorflow # The operator looks for this name.
              # Your image: this repository in its working directory, installed with
              # `pip install ".[examples]"`.
              image: your-registry/digits:latest
              command: [python, examples/digits.py]
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
---
# TensorFlow's server authenticates nobody, so only the job's own pods may reach it.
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
