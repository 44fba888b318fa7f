apiVersion: batch/v1
kind: Job
metadata:
  name: trainmon-demo
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      # The run saved and asks to be run again, after a signal or its time limit.
      - action: Ignore
        onExitCodes: {containerName: trainer, operator: In, values: [75]}
      # Preempted, evicted or drained, perhaps before the run could say so.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  # The next pod waits until this one has saved, or it would resume from the checkpoint before.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        trainmon: run # what the PodMonitor selects
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # a step and a save must fit
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named trainmon would set TRAINMON_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: trainmon-demo:local
          # `args`, because `command` would replace the image's tini. In a shell, `exec` the trainer.
          args: [trainmon, demo, --output=/data/checkpoints]
          env:
            - {name: TRAINMON_NAME, value: demo} # the same in every pod, so that it is one run
            - {name: TRAINMON_HOST, value: 0.0.0.0}
            - {name: TRAINMON_GRACE_PERIOD, value: 120s}
            - name: TRAINMON_TOKEN
              valueFrom:
                secretKeyRef: {name: trainmon, key: token}
          ports:
            - {name: trainmon, containerPort: 18666}
          # No probes. While a native call holds the GIL the server can't answer, and a probe would
          # kill a healthy run. TRAINMON_ABORT_ON_STALL ends one that really hangs.
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm} # the loader's workers outgrow the default
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: trainmon-demo}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: trainmon-demo
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
