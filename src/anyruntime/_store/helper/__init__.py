"""The program that writes layers, as the root of a sandbox. It uses nothing else of ours."""
