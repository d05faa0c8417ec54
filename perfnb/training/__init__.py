"""The training loop and what it is made from."""

from perfnb.recording.roles import Role, module_role

module_role(__name__, Role.TRAINING)
