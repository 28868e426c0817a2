"""Which of a run's processes this is."""

import os

RANK, RANKS = int(os.environ["TEST_RANK"]), int(os.environ["TEST_RANKS"])
RENDEZVOUS = os.environ["RENDEZVOUS"]
