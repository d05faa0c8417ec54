"""Runs of several processes: ranks under torchrun, and Ray."""

from perfnb.recording.roles import Role, module_role

module_role(__name__, Role.TRAINING)
