"""What a sandbox with no engine needs of Linux: user namespaces, seccomp and cgroups."""
