"""What concerns images and needs no engine: Dockerfiles, build contexts and registry logins."""
