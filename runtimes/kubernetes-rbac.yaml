# All that the Kubernetes backend needs, in one namespace:
#   kubectl apply --namespace sandboxes --filename kubernetes-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: anyruntime
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: anyruntime
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  # An exec over a WebSocket is a GET, for which newer clusters ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: anyruntime
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: anyruntime
subjects:
  - kind: ServiceAccount
    name: anyruntime
