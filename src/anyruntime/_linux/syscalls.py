"""The numbers of the system calls that the seccomp filter does not simply allow.

Each row holds a call's number on x86_64, i386 and aarch64, or None where there is no such call.
"""

X86_64, I386, AARCH64 = range(3)
Numbers = tuple[int | None, int | None, int | None]

# The calls up to Linux 6.13 have been judged. Before raising an end, judge each call it adds.
KNOWN = {
    X86_64: (range(336), range(424, 467), range(512, 548)),
    I386: (range(467),),
    AARCH64: (range(295), range(424, 467)),
}

# x32 marks x86_64's numbers with this bit, and has numbers of its own from 512 to 547.
X32_BIT = 0x40000000
X32_OWN = {"ioctl": 514, "kexec_load": 528, "move_pages": 533}

# Each of these has a rule of its own.
SPECIAL: dict[str, Numbers] = {
    "clone": (56, 120, 220),
    "clone3": (435, 435, 435),
    "ioctl": (16, 54, 29),
    "personality": (135, 136, 92),
    "socket": (41, 359, 198),
    "socketcall": (None, 102, None),
}

# Docker denies these to a container that has its default capabilities.
DENIED: dict[str, Numbers] = {
    # Mounts and namespaces.
    "mount": (165, 21, 40),
    "umount": (None, 22, None),
    "umount2": (166, 52, 39),
    "pivot_root": (155, 217, 41),
    "open_tree": (428, 428, 428),
    "move_mount": (429, 429, 429),
    "fsopen": (430, 430, 430),
    "fsconfig": (431, 431, 431),
    "fsmount": (432, 432, 432),
    "fspick": (433, 433, 433),
    "mount_setattr": (442, 442, 442),
    "open_by_handle_at": (304, 342, 265),
    "unshare": (272, 310, 97),
    "setns": (308, 346, 268),
    "sethostname": (170, 74, 161),
    "setdomainname": (171, 121, 162),
    # Parts of the kernel that have no namespace, or a record of exploits.
    "add_key": (248, 286, 217),
    "request_key": (249, 287, 218),
    "keyctl": (250, 288, 219),
    "bpf": (321, 357, 280),
    "perf_event_open": (298, 336, 241),
    "io_uring_setup": (425, 425, 425),
    "io_uring_enter": (426, 426, 426),
    "io_uring_register": (427, 427, 427),
    "userfaultfd": (323, 374, 282),
    "fanotify_init": (300, 338, 262),
    "syslog": (103, 103, 116),
    "lsm_get_self_attr": (459, 459, 459),
    "lsm_set_self_attr": (460, 460, 460),
    "lsm_list_modules": (461, 461, 461),
    # Running the machine.
    "init_module": (175, 128, 105),
    "finit_module": (313, 350, 273),
    "delete_module": (176, 129, 106),
    "kexec_load": (246, 283, 104),
    "kexec_file_load": (320, None, 294),
    "reboot": (169, 88, 142),
    "swapon": (167, 87, 224),
    "swapoff": (168, 115, 225),
    "acct": (163, 51, 89),
    "quotactl": (179, 131, 60),
    "quotactl_fd": (443, 443, 443),
    "vhangup": (153, 111, 58),
    "iopl": (172, 110, None),
    "ioperm": (173, 101, None),
    "settimeofday": (164, 79, 170),
    "stime": (None, 25, None),
    "clock_settime": (227, 264, 112),
    "clock_settime64": (None, 404, None),
    # Reaching into other processes, and placing memory on NUMA nodes.
    "kcmp": (312, 349, 272),
    "pidfd_getfd": (438, 438, 438),
    "process_madvise": (440, 440, 440),
    "mbind": (237, 274, 235),
    "get_mempolicy": (239, 275, 236),
    "set_mempolicy": (238, 276, 237),
    "set_mempolicy_home_node": (450, 450, 450),
    "migrate_pages": (256, 294, 238),
    "move_pages": (279, 317, 239),
    # Obsolete calls, and those that were never implemented.
    "_sysctl": (156, 149, None),
    "afs_syscall": (183, 137, None),
    "bdflush": (None, 134, None),
    "break": (None, 17, None),
    "create_module": (174, 127, None),
    "ftime": (None, 35, None),
    "get_kernel_syms": (177, 130, None),
    "getpmsg": (181, 188, None),
    "gtty": (None, 32, None),
    "idle": (None, 112, None),
    "lock": (None, 53, None),
    "lookup_dcookie": (212, 253, 18),
    "mpx": (None, 56, None),
    "nfsservctl": (180, 169, 42),
    "nice": (None, 34, None),
    "oldfstat": (None, 28, None),
    "oldlstat": (None, 84, None),
    "oldolduname": (None, 59, None),
    "oldstat": (None, 18, None),
    "olduname": (None, 109, None),
    "prof": (None, 44, None),
    "profil": (None, 98, None),
    "putpmsg": (182, 189, None),
    "query_module": (178, 167, None),
    "readdir": (None, 89, None),
    "security": (185, None, None),
    "sgetmask": (None, 68, None),
    "sigaction": (None, 67, None),
    "signal": (None, 48, None),
    "sigpending": (None, 73, None),
    "sigsuspend": (None, 72, None),
    "ssetmask": (None, 69, None),
    "stty": (None, 31, None),
    "sysfs": (139, 135, None),
    "tuxcall": (184, None, None),
    "ulimit": (None, 58, None),
    "uselib": (134, 86, None),
    "ustat": (136, 62, None),
    "vm86": (None, 166, None),
    "vm86old": (None, 113, None),
    "vserver": (236, 273, None),
}
