#!/bin/sh
# Usage: nest.sh COMMAND... Lets an engine inside this container make cgroups below the container's.
set -eu
grep -E '^\S+ \S+ cgroup2? ro' /proc/mounts | while read -r _ folder _; do
    mount -o remount,bind,rw "$folder"
done
# In cgroup v2, a group that hands controllers down may hold no process itself.
cgroup=/sys/fs/cgroup
if [ -f $cgroup/cgroup.controllers ]; then
    mkdir $cgroup/init
    echo $$ > $cgroup/init/cgroup.procs
    sed -E 's/(\w+)/+\1/g' $cgroup/cgroup.controllers > $cgroup/cgroup.subtree_control
fi
# Layers that are there already make `docker load` several times quicker, and removal too.
seed=/dev/.standin-seed
if [ -d $seed/overlay2 ]; then
    tar -C $seed -c --exclude='overlay2/*/diff/*' image overlay2 | tar -C /var/lib/docker -x
    for layer in "$seed"/overlay2/*/diff; do
        mount --bind "$layer" "/var/lib/docker${layer#"$seed"}"
    done
fi
exec "$@"
