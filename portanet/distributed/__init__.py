"""Data-parallel training over MPI: see docs/distributed.md. Without a launcher, a job is one rank and needs no MPI."""

from portanet.distributed.job import Job, init
from portanet.distributed.link import JobError

__all__ = ["Job", "JobError", "init"]
