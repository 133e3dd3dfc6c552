# For the journeys: a lease short enough to wait out, and long enough to hold on a loaded machine.
leaderElection:
  leaseDuration: 10s
  renewDeadline: 7s
  retryPeriod: 1s
