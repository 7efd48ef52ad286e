"""mini-swe-agent's Environment protocol over one blocking Runtime."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from functools import cached_property
from typing import Any

from minisweagent.exceptions import Submitted

import anyruntime as ar

from ..._core.arguments import check_command_size, encoded
from ._config import Config, runtime_for

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_UNAME = {"system": "-s", "node": "-n", "release": "-r", "version": "-v", "machine": "-m"}


class Environment:
    """Starts a sandbox, which lasts until `cleanup()` or until this object is dropped.

    The keywords are those of `Config`. `runtime` is the sandbox, as an `anyruntime.sync.Runtime`.
    """

    def __init__(
        self,
        *,
        config_class: type[Config] = Config,
        logger: logging.Logger | None = None,
        **kwargs: Any,
    ) -> None:
        self.logger = logger or logging.getLogger("minisweagent.environment")
        instance_id, image = _swebench_instance()
        if image:
            kwargs["image"] = image
        self.config = config_class(**kwargs)
        self.runtime = runtime_for(self.config, instance_id).start()
        self.config.cwd = self.runtime.workdir
        if self.runtime.config.type == "podman" and "executable" not in kwargs:
            self.config.executable = "podman"  # The ProgramBench runner copies files with it.
        has_guest = issubclass(ar.backend_class(self.runtime.config.type), ar.ChannelRuntime)
        if not has_guest and "timeout_grace" not in self.config.model_fields_set:
            self.config.timeout_grace = None  # Only a guest can interrupt a command.
        self.logger.info("Started the sandbox %s", self.runtime.name)

    @property
    def container_id(self) -> str | None:
        """The id that the ProgramBench runner passes to `docker cp`, if this is a container."""
        return self.runtime.id if isinstance(self.runtime.config, ar.DockerConfig) else None

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run the action's `command`, and return its `output`, `returncode` and `exception_info`.

        Raises Submitted if the command hands in the agent's work, and SandboxError if the sandbox
        has failed.
        """
        config, command = self.config, action.get("command", "")
        try:  # A fault in the command is the model's to mend. One in the config must raise.
            encoded(command, "The command")
            check_command_size([*config.interpreter, command], {})
        except ar.ConfigError as error:
            return _failure(error, str(error))
        timeout = timeout or config.timeout
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        try:
            result = self.runtime.run(
                [*config.interpreter, command],
                cwd=cwd or config.cwd,
                env=forwarded | config.env,
                timeout=timeout,
                timeout_grace=config.timeout_grace,
                merge_stderr=True,
                max_output=config.max_output,
            )
        except ar.CommandTimeout as error:
            message = f"The command timed out after {timeout:g} seconds, and was stopped."
            return _failure(error, message, error.result.text())
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            return _failure(error, f"The working directory cannot be entered: {error}")
        output = {"output": result.text(), "returncode": result.exit_code, "exception_info": ""}
        if result.out_of_memory:
            output["exception_info"] = "A process of the command was killed for lack of memory."
        first_line, _, submission = result.stdout.lstrip().partition("\n")
        if not result.ok or first_line.strip() != _SUBMIT:
            return output
        if result.truncated:  # A patch with its middle missing would be graded as the agent's.
            problem = f"Nothing was submitted, as the output is over {config.max_output} bytes."
            return {**output, "returncode": -1, "exception_info": problem}
        extra = {"exit_status": "Submitted", "submission": submission}
        raise Submitted({"role": "exit", "content": submission, "extra": extra})

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """Return the config's keys, and the fields of `platform.uname()` for the sandbox."""
        return {**self._settings(), **self._uname, **kwargs}

    def serialize(self) -> dict[str, Any]:
        """Return this environment's part of a trajectory. It works after the sandbox has gone."""
        kind = type(self)
        config = {
            "environment": self._settings(),
            "environment_type": f"{kind.__module__}.{kind.__name__}",
        }
        return {"info": {"config": config}}

    def cleanup(self) -> None:
        """Remove the sandbox. It is safe to repeat, and a removal that fails is only logged."""
        self.runtime.__exit__(None, None, None)

    def _settings(self) -> dict[str, Any]:
        options = set(self.config.model_extra or ())
        # The backend dumps its own options, as it knows which are secret.
        return {
            **self.config.model_dump(mode="json", exclude=options),
            **self.runtime.config.model_dump(mode="json", include=options),
        }

    @cached_property
    def _uname(self) -> dict[str, str]:
        """The stock prompts describe the system by these, and advise BSD's `sed` on a Mac."""
        script = "; ".join(f'echo "$(uname {flag})"' for flag in _UNAME.values())
        result = self.runtime.shell(script, timeout=max(self.config.timeout, 30), max_output=4096)
        values = dict(zip(_UNAME, result.stdout.splitlines(), strict=False))
        return {field: values.get(field, "") for field in (*_UNAME, "processor")}


def _failure(error: Exception, message: str, output: str = "") -> dict[str, Any]:
    """Tell the model of a failure that is its command's doing, as the Docker environment does."""
    return {
        "output": output,
        "returncode": -1,
        "exception_info": message,
        "extra": {"exception_type": type(error).__name__, "exception": message},
    }


def _swebench_instance() -> tuple[str | None, str | None]:
    """Return the id and the image of the instance for which a SWE-bench runner is calling.

    Those runners pass the image only to classes on a list of their own, and have no hook. So it
    is read from the frame of the function that has chosen it.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "get_sb_environment":
            found = frame.f_locals
            return found.get("instance", {}).get("instance_id"), found.get("image_name")
    return None, None
