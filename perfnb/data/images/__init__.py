"""`perfnb.images`: batches from image files and shards."""

from perfnb.recording.roles import Role, module_role

module_role(__name__, Role.IMAGES)
