"""Gathers the evidence for findings while a loop runs, for `train` and `profile` alike."""

from perfnb.recording.roles import Role, module_role

module_role(__name__, Role.PROFILER)
