"""The program at the far end of the channel.

It runs on Python 3.7 or newer, imports only the standard library and itself, and does so at
start, because a command may delete the image's Python. It has one thread, which lets it change
user, directory and limits around a system call.
"""
