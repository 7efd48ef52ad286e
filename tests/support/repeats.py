"""Tests that repeat another on one more backend, image or fault. CI has no time for them."""

import re

_REPEATS = (
    # test_the_cells_of_a_backend_in_one_sandbox runs these, without a start for each.
    r"test_cell\[(docker|docker_bare|prime)-(?!exit_codes_)",
    r"test_(1_gib_up_and_down|500_mb_of_output)\[subprocess",
    r"test_the_checks_pass\[(no_proc|no_locks_limit)",
    r"test_a_lasting_fault_in_a_command_is_never_an_exit_code\[start-.*(402|429|stall_after)",
    r"matrix/test_commands\.py::test_(?!stdin_can|a_stopped|no_error|commands_begin).*\[prime",
    r"network/test_ports\.py::.*[\[-]prime[\]-]",
    r"matrix/test_sync\.py::test_an_interrupt.*\[prime",
    r"test_a_command_example_succeeds\[cli-[01]\]",
    r"test_closed_at_start_then_open_then_closed\[none",
    r"test_the_images_user_is_who_docker_would_make_it\[4242",
    r"test_the_guest_leaks_no_descriptors\[subprocess",
)


def is_repeat(test_id):
    return any(re.search(pattern, test_id) for pattern in _REPEATS)
