"""Read Dockerfiles, build contexts and registry logins, none of which needs an engine."""
