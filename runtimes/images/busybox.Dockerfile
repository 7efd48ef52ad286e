# The test image with no Python, bash or libc, from a public base. busybox.sh needs no registry.
FROM busybox:musl
