"""What is compared. Each module imports one library, and runs in that library's environment.

A module's `sandbox(image)` is an async context manager that gives an object with:

- `folder`, where files may go
- `run(argv)` and `run_as(user, argv)`, which give the exit code and stdout
- `session()`, an async context manager that gives such a function of a script
- `write(path, data)` and `read(path)`

A module whose stops leave work to the background has `removals()`, which waits for that work.

Output is text or bytes, as the library gives it, so that no conversion of ours is timed.
"""
