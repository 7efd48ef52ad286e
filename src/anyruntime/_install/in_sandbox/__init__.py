"""Programs that are sent to a sandbox as text. They take only the standard library of 3.8."""
