# One agent as a Kubernetes Job. Not run on a cluster here: see docs/fleet.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: agent
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # Kubernetes unmasks /proc only for a pod with a user namespace of its own.
      hostUsers: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
      containers:
        - name: agent
          # Yours: Debian or Ubuntu with the .deb, the agent, and a user 1000 whose home is /home/agent.
          image: registry.example/agent:1
          workingDir: /work
          command: [sandbox-run, --profile, dev, --timeout, 1h, --events, /home/agent/events.jsonl, --]
          args: [agent, --task, fix the build]
          # In place of --memory and --cpus: a container's cgroup is read-only, so those are refused.
          resources:
            limits:
              memory: 2Gi
              cpu: "2"
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            # The kernel mounts a fresh /proc only where none of the old one is covered.
            procMount: Unmasked
            # The runtime's default profiles forbid namespaces and mounts. The command still gets
            # sandbox-run's own filter.
            seccompProfile:
              type: Unconfined
            # On Ubuntu 24.04 and later this is denied user namespaces. There, load the package's profile
            # on the nodes, and use: { type: Localhost, localhostProfile: usr.bin.sandbox-run }
            appArmorProfile:
              type: Unconfined
          volumeMounts:
            - { name: work, mountPath: /work }
            - { name: home, mountPath: /home/agent }
      # These end with the pod. To keep the work, the log and what was rescued, use claims.
      volumes:
        - { name: work, emptyDir: {} }
        - { name: home, emptyDir: {} }
