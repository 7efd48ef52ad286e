"""What can be switched. Prime does not document these, so the backend must work either way."""

API_KEY = "test-key"

# Name: (default, contrary).
_UNKNOWN = {
    "honours_user": (True, False),
    "honours_image_user": (True, False),
    "honours_image_workdir": (True, False),
    "signals_reach_group": (True, False),
    "signal_exit_code": ("128+n", -1),
    "end_waits_for_pipes": (False, True),
    "cancel_kills_command": (False, True),
    "output_replay": (True, False),
    "upload_mode": (0o644, 0o600),
    "job_polls_reset_idle": (False, True),
    "running_job_holds_idle": (False, True),
    "batch_notices_lost_jobs": (True, False),
    "copies_hold_checkpoint": (False, True),
    "release_seconds": (0, 0.3),
    "idle_report": ("TIMEOUT", "TERMINATED"),
}
CONTRARY = {name: contrary for name, (_, contrary) in _UNKNOWN.items()}
DEFAULTS = {name: default for name, (default, _) in _UNKNOWN.items()} | {
    "batch_routes": True,
    "max_stdin_write": 1 << 20,
    "max_per_page": 1000,
    "policy_delay": 0,
    "lan_delay": 0,
    "provision_seconds": 0,
    "image_build_seconds": 0,
    "job_seconds": 0,
    "checkpoint_seconds": 0,
    "checkpoint_error": None,
    "token_seconds": 3600,
}
