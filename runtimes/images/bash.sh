#!/bin/sh
# Usage: bash.sh ROOT SCRATCH. Adds bash to ROOT, which holds the busybox image.
set -eu
sh "$(dirname "$0")/unpack-package.sh" bash-static "$2"
cp "$(find "$2" -type f -path '*/bin/bash-static')" "$1/bin/bash"
# Debian's BusyBox is built without nohup, which Prime's SDK needs to launch a job.
printf '%s\n' '#!/bin/sh' "trap '' HUP" 'exec "$@"' > "$1/bin/nohup"
chmod 755 "$1/bin/nohup"
